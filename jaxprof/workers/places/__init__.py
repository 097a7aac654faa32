"""The places that --on can name. Each module here is one, and gives its address as `ADDRESS`."""

import importlib
import pkgutil
from collections.abc import Iterable

from jaxprof.errors import RequestError
from jaxprof.workers.protocol import Address


def kinds_of_address() -> list[type[Address]]:
    # Backwards, messages name ssh first and this machine last.
    names = sorted((module.name for module in pkgutil.iter_modules(__path__)), reverse=True)
    return [importlib.import_module(f"{__name__}.{name}").ADDRESS for name in names]


def parse_addresses(texts: Iterable[str]) -> tuple[Address, ...]:
    addresses = tuple(dict.fromkeys(_parse_address(text.strip()) for text in texts))
    for position, address in enumerate(addresses):
        for earlier in addresses[:position]:
            address.check_beside(earlier)
    return addresses


def _parse_address(text: str) -> Address:
    kinds = kinds_of_address()
    for kind in kinds:
        if address := kind.parse(text):
            return address
    *forms, last_form = (form for kind in kinds for form in kind.FORMS)
    raise RequestError(f"--on cannot be '{text}'.", f"Give {', '.join(forms)} or {last_form}.")
