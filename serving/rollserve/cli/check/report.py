"""What `rollserve check` prints. The text is a view of the JSON document, so the two cannot differ."""

import os
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import click

from rollserve_engine.metadata.vision import has_vision_tower

from ...artifacts.locations import LocationKind, Source
from ...config.findings import Finding
from ...config.resolve import Resolved
from ...config.settings.value_types import MB
from ...planning.mode import Mode
from ...planning.placement import Machine
from ...planning.planner import ModelPlan
from ...planning.spec import why_no_images
from ...urls import hide_credentials
from .discovery import CheckResult

Document = dict[str, Any]

COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
WIDEST_COLUMN = 60


def as_document(result: CheckResult, machine: Machine, with_defaults: bool) -> Document:
    return {
        "ok": result.ok,
        "machine": {"cores": machine.cores, "gpus": machine.gpus},
        "settings": _settings(result.server.resolved, with_defaults),
        "findings": list(map(_finding, result.findings)),
        "models": [_model(source, plan, with_defaults) for source, plan in result.models],
    }


def _finding(finding: Finding) -> Document:
    file, line = finding.place
    return {
        "level": finding.level.name.lower(),
        "origin": finding.origin,
        "file": file,
        "line": line,
        "problem": finding.problem,
        "fix": finding.fix,
    }


def _settings(resolved: Resolved[Any], with_defaults: bool) -> list[Document]:
    return [
        {"key": key, "value": value, "origin": origin or "default"}
        for key, value, origin in resolved.table()
        if origin or with_defaults
    ]


def _model(source: Source, plan: ModelPlan | None, with_defaults: bool) -> Document:
    handling, checkpoint = plan and plan.handling, plan and plan.checkpoint
    config = plan.config if plan else None
    # Their values are not shown: nothing tells us which are secrets.
    private = [entry for key, entry in config.unknown.items() if config.handler.mentions(key)] if config else []
    return {
        "name": source.name,
        "version": source.version,
        "url": source.url,
        "backend": plan and plan.backend,
        "mode": handling and handling.mode,
        "task": handling and handling.task,
        "handler": hide_credentials(handling.code.entry) if handling and handling.code else None,
        "checkpoint": {
            "kind": checkpoint.kind,
            "where": checkpoint.where or None,
            "modelType": checkpoint.config and checkpoint.config.get("model_type"),
            "seen": checkpoint.config is not None,
            "format": (plan.memory.weights.format or None) if plan and plan.memory else None,
        }
        if checkpoint
        else None,
        "workers": [
            {"device": str(group.device), "min": group.min_workers, "max": group.max_workers, "ranks": parallel.ranks}
            for group, parallel in (zip(plan.groups, plan.parallelism, strict=False) if plan else ())
        ],
        "memory": list(_memory(plan)) if plan else [],
        "toolCallParser": plan and plan.parsers.tool_call_parser,
        "reasoningParser": plan and plan.parsers.reasoning_parser,
        "images": _images(plan) if plan else None,
        "settings": _settings(config, with_defaults) if config else [],
        "handlerKeys": [{"key": entry.key, "origin": entry.origin} for entry in private],
        "findings": list(map(_finding, plan.findings if plan else ())),
    }


def _images(plan: ModelPlan) -> Document | None:
    """Of a model that has a vision tower."""
    config, settings = plan.checkpoint and plan.checkpoint.config, plan.config.settings
    if not (config and has_vision_tower(config) and plan.handling and plan.handling.mode is Mode.ROLLING):
        return None
    reason = why_no_images(config, settings)
    return {"limit": 0 if reason else settings.max_images, "whyNone": reason}


def _memory(plan: ModelPlan) -> Iterator[Document]:
    """Of one worker, on each kind of device."""
    settings, memory = plan.config.settings, plan.memory
    pairs = zip(plan.groups, plan.parallelism, strict=False)
    for kind, (device, parallel) in {group.device.kind: (group.device, ranks) for group, ranks in pairs}.items():
        if memory:
            need, stored = memory.footprint(settings, device, parallel), memory.weights
            yield {
                "device": kind,
                "totalBytes": need.total,
                "weightBytes": need.weights,
                "cacheBytes": need.cache,
                "cacheTokens": need.cache_tokens,
                "processBytes": need.process,
                "statedBy": need.stated and need.stated[0],
                "roundedTo": memory.rounds_to(settings, device, parallel),
                "widened": bool(
                    stored.widened or (stored.quantized and memory.why_dequantized(settings, device, parallel))
                ),
                "cacheDtype": "int8" if memory.has_int8_cache(settings, device) else "auto",
            }


def as_text(document: Document) -> str:
    lines = [line for model in document["models"] for line in (*_model_lines(model), "")]
    if document["settings"] or document["findings"]:
        lines += [click.style("Server and store", bold=True), *_details(document), ""]
    counts = Counter(finding["level"] for part in (document, *document["models"]) for finding in part["findings"])
    totals = {"model": len(document["models"]), "error": counts["error"], "warning": counts["warning"]}
    summary = ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in totals.items())
    return "\n".join([*lines, click.style(summary, bold=True)])


def _safe(text: object) -> str:
    """Users' text must not forge a line or drive the terminal. Paths are shortened to start from here."""
    here = os.path.join(os.getcwd(), "")
    short = str(text).removeprefix(here) if here != os.sep else str(text)
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in short)


def _model_lines(model: Document) -> Iterator[str]:
    title = ":".join(filter(None, (model["name"], model["version"])))
    yield f"{click.style(_safe(title), bold=True)}  {_safe(model['url'])}"
    facts = {
        "back end": model["backend"],
        "mode": model["mode"] and ", ".join(filter(None, (model["mode"], model["task"]))),
        "handler": model["handler"],
        "checkpoint": model["mode"] and model["checkpoint"] and _checkpoint(model["checkpoint"]),
        "workers": _workers(model["workers"]),
        "memory": "; ".join(map(_footprint, model["memory"])),
        "tool calls": model["toolCallParser"],
        "reasoning": model["reasoningParser"],
        "images": model["images"] and _image_limit(model["images"]),
    }
    yield from (f"  {name + ':':12}{_safe(fact)}" for name, fact in facts.items() if fact)
    yield from _details(model)


def _image_limit(images: Document) -> str:
    return f"none: {images['whyNone']}" if images["whyNone"] else f"up to {images['limit']} in a chat"


def _checkpoint(checkpoint: Document) -> str:
    if checkpoint["seen"]:
        about = "; ".join(filter(None, (checkpoint["modelType"] or "no model_type", checkpoint["format"])))
        return f"{checkpoint['where']} ({about})"
    if checkpoint["kind"] in (LocationKind.DIRECTORY, LocationKind.GGUF):  # An error says why it cannot be read.
        return str(checkpoint["where"])
    return f"{checkpoint['where'] or 'unknown'} (not on disk: taken for a model that fits these settings)"


def _footprint(memory: Document) -> str:
    total, weights, cache, process = (memory[f"{part}Bytes"] // MB for part in ("total", "weight", "cache", "process"))
    each = f"{total} MB a worker on {'a GPU' if memory['device'] == 'gpu' else 'the CPU'}"
    if memory["statedBy"]:
        return f"{each}, as {memory['statedBy']} says"
    how = f"{memory['roundedTo'] or ''}{'widened' * memory['widened']} weights".lstrip()
    tokens = f"{'int8 ' * (memory['cacheDtype'] == 'int8')}cache for {memory['cacheTokens']} tokens"
    return f"{each}: {weights} of {how}, {cache} of {tokens}, {process} to run"


def _workers(groups: list[Document]) -> str:
    parts = []
    for (min_workers, max_workers, ranks), alike in groupby(groups, itemgetter("min", "max", "ranks")):
        devices = [group["device"] for group in alike]
        count = (
            f"{min_workers}{f' to {max_workers}' * (max_workers > min_workers)}{f' (of {ranks} ranks)' * (ranks > 1)}"
        )
        parts.append(f"{count} on {'each of ' * (len(devices) > 1)}{', '.join(devices)}")
    return "; ".join(parts)


def _details(part: Document) -> Iterator[str]:
    rows = [(_safe(f"{row['key']}={row['value'] or ''}"), row["origin"]) for row in part["settings"]]
    rows += [(_safe(f"{row['key']} (for the handler)"), row["origin"]) for row in part.get("handlerKeys", ())]
    width = min(WIDEST_COLUMN, max((len(text) for text, _ in rows), default=0))
    if rows:
        yield "  settings:"
    yield from (f"    {text:{width}}  {click.style(_safe(origin), dim=True)}" for text, origin in rows)
    for finding in part["findings"]:
        level = click.style(finding["level"], COLOURS[finding["level"]], bold=True)
        yield f"  {_safe(finding['origin'])}: {level}: {_safe(finding['problem'])}"
        if finding["fix"]:
            yield f"    fix: {_safe(finding['fix'])}"
