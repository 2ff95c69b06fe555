"""Factorization machines from a raw table to one model file.

The public names are those in __init__.pyi. Each is imported when it is first used.
"""

import lazy_loader as _lazy_loader

from fieldwise._version import __version__ as __version__

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
