"""What a secured broker needs: certificates, and an operator with its accounts and users."""

import base64
import hashlib
import json
import os
import time

import nkeys
import trustme


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self._ca, self._folder = trustme.CA(), folder
        self.file = folder / "ca.pem"
        self._ca.cert_pem.write_to_path(self.file)

    def issue(self, name, **options):
        """The files of a certificate and of its key."""
        leaf = self._ca.issue_cert(name, **options)
        cert, key = self._folder / f"{name}.pem", self._folder / f"{name}.key"
        leaf.cert_chain_pems[0].write_to_path(cert)
        leaf.private_key_pem.write_to_path(key)
        return cert, key

    def config(self, name="127.0.0.1", *, mutual=False, **options):
        cert, key = self.issue(name, **options)
        verify = f'ca_file: "{self.file}", verify: true' if mutual else ""
        return f'tls {{ cert_file: "{cert}", key_file: "{key}", timeout: 10\n{verify} }}\n'


class Operator:
    """With one account that has JetStream, and the system account that this needs."""

    def __init__(self):
        self._keys = _new_keys(nkeys.PREFIX_BYTE_OPERATOR)
        self._system, self._account = _new_keys(nkeys.PREFIX_BYTE_ACCOUNT), _new_keys(nkeys.PREFIX_BYTE_ACCOUNT)

    def config(self):
        limits = dict.fromkeys(("subs", "data", "payload", "imports", "exports", "conn", "leaf"), -1)
        jetstream = dict.fromkeys(("mem_storage", "disk_storage", "streams", "consumer"), -1)
        accounts = {
            _public(keys): _jwt(self._keys, keys, type="account", limits={**each, "wildcards": True})
            for keys, each in ((self._system, limits), (self._account, limits | jetstream))
        }
        return (
            f'operator: "{_jwt(self._keys, self._keys, type="operator")}"\n'
            f'system_account: "{_public(self._system)}"\n'
            f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts, indent=1)}\n"
        )

    def credentials(self):
        """The text of a new user's file."""
        user = _new_keys(nkeys.PREFIX_BYTE_USER)
        jwt = _jwt(self._account, user, type="user", subs=-1, data=-1, payload=-1)
        return (
            f"-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\nKeep the seed secret.\n\n"
            f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
        )


def _new_keys(kind):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), kind))


def _public(keys):
    return keys.public_key.decode()


def _jwt(issuer, subject, **nats):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    claims = {"iat": int(time.time()), "iss": _public(issuer), "sub": _public(subject), "nats": {**nats, "version": 2}}
    claims["jti"] = hashlib.sha256(json.dumps(claims).encode()).hexdigest()
    signed = b".".join(encode(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, claims))
    return (signed + b"." + encode(issuer.sign(signed))).decode()
