"""Small schemas that become very large once their references are followed."""


def to(number):
    return {"$ref": f"#/$defs/d{number}"}


def defined(link, count, last=None):
    return link(0) | {"$defs": {f"d{n}": link(n + 1) for n in range(count)} | {f"d{count}": last or {}}}


def chain(count, last=None):
    return defined(lambda n: {"type": "object", "properties": {"a": to(n)}, "required": ["a"]}, count, last)


def doubling(count):
    return defined(lambda n: {"allOf": [to(n), to(n)]}, count)
