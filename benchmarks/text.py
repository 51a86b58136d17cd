"""English text that every Python has: the language reference's topics, from the standard library."""

from pydoc_data.topics import topics


def english() -> str:
    paragraphs = (" ".join(p.split()) for name in sorted(topics) for p in topics[name].split("\n\n"))
    prose = (p for p in paragraphs if len(p) > 200 and sum(c.isalpha() or c == " " for c in p) > 0.93 * len(p))
    return "\n\n".join(dict.fromkeys(prose))
