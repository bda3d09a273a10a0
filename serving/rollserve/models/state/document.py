"""The format of state.json. A change to it needs a new version, and every earlier one must still be read."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ...planning.placement import Device
from ..bounds import MAX_WORKERS, Bounds
from ..registration import SETTING_PARAMETERS, ModelRegistration
from .records import Key, SavedAdapter, SavedModel, SavedState

FORMAT, VERSION = "rollserve-state", 1

Fields = dict[str, Any]

KEY: Fields = {"name": str, "version": str | None}
DEVICE = re.compile(r"cpu|gpu[0-9]{1,4}(\+gpu[0-9]{1,4})*")


class Damaged(ValueError):
    pass


class TooNew(ValueError):
    pass


def encode(state: SavedState) -> bytes:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "models": [_model_document(key, model) for key, model in state.models.items() if model != SavedModel()],
        "removed": [{"name": name, "version": version, "url": url} for (name, version), url in state.removed.items()],
    }
    return (json.dumps(document, indent=2) + "\n").encode()


def _model_document(key: Key, model: SavedModel) -> Fields:
    given = model.registration
    return {
        "name": key[0],
        "version": key[1],
        "registration": given and {"url": given.url, "parameters": given.parameters},
        "bounds": [
            {"device": str(device), "min_worker": bounds.min_workers, "max_worker": bounds.max_workers}
            for device, bounds in model.bounds.items()
        ],
        "adapters": [
            {"name": name, "src": adapter.src, "preload": adapter.preload, "pin": adapter.pin}
            for name, adapter in model.adapters.items()
        ],
        "removed_adapters": sorted(model.removed_adapters),
    }


def decode(data: bytes) -> SavedState:
    """Strict, since whatever it passed over would be gone after the next write."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"it is not JSON: {error}" if data else "it is empty") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Damaged(f'it does not say "format": "{FORMAT}"')
    if type(version := document.get("version")) is not int or version < 1:
        raise Damaged("its version is not a positive whole number")
    if version > VERSION:
        raise TooNew(f"its format has version {version}, and this rollserve reads up to version {VERSION}")
    _check(document, "the document", {"format": str, "version": int, "models": list, "removed": list})
    fields = KEY | {"registration": dict | None, "bounds": list, "adapters": list, "removed_adapters": list}
    models, removed = (
        _items(document["models"], "models", fields, *KEY),
        _items(document["removed"], "removed", KEY | {"url": str}, *KEY),
    )
    return SavedState(
        {(item["name"], item["version"]): _model(item, where) for where, item in models},
        {(item["name"], item["version"]): item["url"] for _, item in removed},
    )


def _check(item: object, where: str, fields: Fields) -> None:
    if not isinstance(item, dict):
        raise Damaged(f"{where} is not an object")
    if unknown := item.keys() - fields.keys():
        raise Damaged(f"{where} has the unknown field {min(unknown)[:60]!r}")
    for name, kind in fields.items():
        if name not in item:
            raise Damaged(f"{where} lacks {name!r}")
        if not isinstance(item[name], kind) or isinstance(item[name], bool) != (kind is bool) or item[name] == "":
            raise Damaged(f"{where} has the wrong kind of value for {name!r}")


def _items(items: list[Any], place: str, fields: Fields, *unique: str) -> Iterator[tuple[str, Fields]]:
    seen = set()
    for index, item in enumerate(items):
        _check(item, where := f"{place}[{index}]", fields)
        if (identity := tuple(item[name] for name in unique)) in seen:
            raise Damaged(f"{where} repeats an earlier {' and '.join(unique)}")
        seen.add(identity)
        yield where, item


def _model(item: Fields, where: str) -> SavedModel:
    model = SavedModel()
    if (given := item["registration"]) is not None:
        _check(given, f"{where}.registration", {"url": str, "parameters": dict})
        known = {name: str for name in SETTING_PARAMETERS if name in given["parameters"]}
        _check(given["parameters"], f"{where}.registration.parameters", known)
        model.registration = ModelRegistration(given["url"], given["parameters"])
    fields: Fields = {"device": str, "min_worker": int | None, "max_worker": int | None}
    for place, one in _items(item["bounds"], f"{where}.bounds", fields, "device"):
        least, most = one["min_worker"], one["max_worker"]
        if not DEVICE.fullmatch(one["device"]):
            raise Damaged(f"{place} does not name a device, such as cpu or gpu0")
        if most == 0 or not 0 <= (least or 0) <= (most or MAX_WORKERS) <= MAX_WORKERS:
            raise Damaged(f"{place} is not a range of workers")
        model.bounds[Device(tuple(map(int, re.findall("[0-9]+", one["device"]))))] = Bounds(least, most)
    fields = {"name": str, "src": str | None, "preload": bool, "pin": bool}
    for _, one in _items(item["adapters"], f"{where}.adapters", fields, "name"):
        model.adapters[one["name"]] = SavedAdapter(one["src"], one["preload"], one["pin"])
    if not all(isinstance(name, str) for name in item["removed_adapters"]):
        raise Damaged(f"{where}.removed_adapters is not a list of names")
    model.removed_adapters = set(item["removed_adapters"])
    return model
