"""The sources of keys that can change: logins, OAuth, Vault and AWS."""
