"""Making a chart's specification fit a narrow place without shrinking its text. The page's script does the same."""

import re
from typing import Any

import vl_convert

Spec = dict[str, Any]
# Breaks a label into lines of about so many letters.
_WRAPPED = r"split(trim(replace(datum.label, regexp('(.{1,17})( |$)', 'g'), '$1\n')), '\n')"
_TRIES = 4


def stacked(spec: Any) -> Any:
    """Return the chart with its panels one under another, its row labels wrapped, and its legends in short rows."""
    if isinstance(spec, list):
        return list(map(stacked, spec))
    if not isinstance(spec, dict):
        return spec
    found = {key: part if key in ("datasets", "data") else stacked(part) for key, part in spec.items()}
    if "hconcat" in found:
        found["vconcat"] = found.pop("hconcat")
    if "concat" in found or "facet" in found:
        found["columns"] = 1
    if isinstance(legend := found.get("legend"), dict) and "field" in found:
        longest = max(map(len, map(str, found.get("scale", {}).get("domain", [""]))))
        found["legend"] = legend | ({"columns": 1 if longest > 18 else 2} if "columns" in legend else {})
    if found.get("type") == "nominal" and (axis := found.get("axis")) and "labelPadding" in axis:
        found["axis"] = {"labelExpr": _WRAPPED} | axis
    if "config" in found:
        found["config"] = found["config"] | {
            "legend": found["config"].get("legend", {}) | {"layout": {"top": {"direction": "vertical"}}}
        }
    return found


def scaled(spec: Any, factor: float) -> Any:
    """Only the plots' widths change."""
    if isinstance(spec, list):
        return [scaled(part, factor) for part in spec]
    if not isinstance(spec, dict):
        return spec
    found = {key: part if key in ("datasets", "data", "mark") else scaled(part, factor) for key, part in spec.items()}
    return found | ({"width": round(found["width"] * factor)} if isinstance(found.get("width"), int | float) else {})


def size_of(spec: Spec) -> tuple[float, float]:
    found = re.search(r'width="([0-9.]+)" height="([0-9.]+)"', vl_convert.vegalite_to_svg(spec))
    assert found is not None
    return float(found[1]), float(found[2])


def fitted(spec: Spec, width: float) -> tuple[Spec, float]:
    """Return the specification for a place of so many pixels, and its height there."""
    spec = stacked(spec) if size_of(spec)[0] > 1.15 * width else spec
    for _ in range(_TRIES):
        if (size := size_of(spec))[0] <= width:
            break
        spec = scaled(spec, (width / size[0]) ** 1.3 * 0.99)
    return spec, size[1]
