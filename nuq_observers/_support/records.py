"""A list of plain records that prints as a table."""

import html
from typing import Any


class Records(list[dict[str, Any]]):
    _columns: tuple[tuple[str, str, str], ...]  # Key, heading and format. Numbers have a format.

    def _total(self) -> str:
        raise NotImplementedError

    def _remarks(self) -> list[str]:
        return []

    def _advice(self) -> list[str]:
        return []

    def _rows(self) -> list[dict[str, Any]]:
        return self

    def _foot(self) -> list[str]:
        return [*map(_printable, self._remarks()), self._total(), *self._advice()]

    def __repr__(self) -> str:
        rows = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.rjust if style else str.ljust for *_, style in self._columns]
        lines = (
            "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True))
            for row in rows
        )
        return "\n".join([*map(str.rstrip, lines), *self._foot()])

    def _repr_html_(self) -> str:
        head, *rows = ([html.escape(cell) for cell in row] for row in self._cells())
        body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
        caption = "<br>".join(html.escape(line, quote=False) for line in self._foot())
        # The classes keep a notebook from reading a name with dollar signs as mathematics.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><caption>{caption}</caption>'
            f"<tr><th>{'</th><th>'.join(head)}</th></tr>{body}</table>"
        )

    def _cells(self) -> list[list[str]]:
        def cell(value: Any, style: str) -> str:
            return "" if value is None else _printable(format(value, style))

        columns = self._columns
        rows = ([cell(row[key], style) for key, _, style in columns] for row in self._rows())
        return [[heading for _, heading, _ in columns], *rows]


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
