"""A user's script: `script.py INPUT SESSION [ID]`."""

import sys

from shop import shop

text, session, *id = sys.argv[1:]
print(shop.run(text, session=session, id=id[0] if id else None).output)
