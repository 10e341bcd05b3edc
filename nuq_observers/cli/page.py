"""One HTML page of a model's layers, with no script and nothing to fetch."""

import html
import math
from typing import Any

_WIDTH, _HEIGHT, _MARGIN = 300, 72, 6
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --bar: #2f7ec1; --level: #e0801f; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 88rem; margin: auto; padding: 1rem; }
h1 { font-size: 1.5rem; margin-bottom: 0; } h2 { font-size: 1.15rem; margin-top: 2rem; }
h1, figcaption, td:first-child { overflow-wrap: anywhere; }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(17rem, 1fr)); gap: 0.8rem; }
figure { margin: 0; padding: 0.6rem; border: 1px solid var(--line); border-radius: 6px;
  display: flex; flex-direction: column; justify-content: space-between; }
figcaption b { display: block; font: 600 13px ui-monospace, monospace; }
small { display: block; font-size: 12px; opacity: 0.75; }
svg { width: 100%; margin-top: 0.4rem; } text { font-size: 11px; fill: currentColor; }
.bars { stroke: var(--bar); } .levels { stroke: var(--level); }
table { border-collapse: collapse; font-size: 13px; }
th, td { padding: 0.15rem 1rem 0.15rem 0; border-bottom: 1px solid var(--line); text-align: left; }
th:nth-child(n+4), td:nth-child(n+4) { text-align: right; }
"""


def render(result: dict[str, Any], summary: str) -> str:
    layers, title = result["layers"], _text(result["path"])
    figures = "\n".join(_figure(layer) for layer in layers if layer["levels"])
    rows = "\n".join(_row(layer) for layer in layers if not layer["levels"])
    packed = f"""<h2>Levels and code usage</h2>
<p>Orange marks are the levels, before the scale. Each blue bar is the share of the weights on that
level. The entropy of those shares is the fewest bits that a code could take on average.</p>
<main>{figures}</main>"""
    others = f"""<h2>Other tensors</h2>
<table><tr><th>Tensor<th>Format<th>Shape<th>Bits<th>Bytes
{rows}</table>"""
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><link rel="icon" href="data:,"><style>{_STYLE}</style>
<h1>{title}</h1><p>{summary}</p>
{packed * bool(figures)}
{others * bool(rows)}
</html>
"""


def shape(layer: dict[str, Any]) -> str:
    return " x ".join(map(str, layer["shape"]))


def _text(text: str) -> str:
    return html.escape(text if text.isprintable() else repr(text))


def _row(layer: dict[str, Any]) -> str:
    texts = _text(layer["name"]), _text(layer["format"]), shape(layer)
    return "<td>".join(["<tr>", *texts, f"{layer['bits_per_weight']:.2f}", f"{layer['bytes']:,}"])


def _figure(layer: dict[str, Any]) -> str:
    levels, total = layer["levels"], max(layer["weights"], 1)
    shares = [count / total for count in layer["code_counts"]]
    entropy = sum(-share * math.log2(share) for share in shares if share)
    unused = f", {shares.count(0)} unused" * (0 in shares)
    usage = f"{len(levels)} levels{unused}, entropy {entropy:.2f} bits, top {max(shares):.1%}"
    low, span = levels[0], levels[-1] - levels[0] or 1
    places = [_MARGIN + (_WIDTH - 2 * _MARGIN) * (level - low) / span for level in levels]
    tallest, thickness = max(shares) or 1, max(min(7, 110 / len(levels)), 0.9)
    bars = (
        f"M{x:.1f} {_HEIGHT}v-{_HEIGHT * s / tallest:.1f}"
        for x, s in zip(places, shares, strict=True)
    )
    marks = (f"M{x:.1f} {_HEIGHT + 2}v5" for x in places)
    return f"""<figure><figcaption><b>{_text(layer["name"])}</b>
<small>{_text(layer["format"])}</small>
<small>{shape(layer)}, {layer["bits_per_weight"]:.2f} bits, {layer["bytes"]:,} bytes</small>
<small>{usage}</small></figcaption>
<svg viewBox="0 0 {_WIDTH} {_HEIGHT + 21}" role="img" aria-label="{usage}">
<path class="bars" stroke-width="{thickness:.1f}" d="{"".join(bars)}"/>
<path class="levels" stroke-width="{min(thickness, 1.5):.1f}" d="{"".join(marks)}"/>
<text y="{_HEIGHT + 19}">{low:.3g}</text>
<text x="{_WIDTH}" y="{_HEIGHT + 19}" text-anchor="end">{levels[-1]:.3g}</text></svg></figure>"""
