"""The syntax of an instruction's `op_name`: its scopes, and then its primitive."""


def split_outside_brackets(text: str, separator: str) -> list[str]:
    parts, depth, start = [], 0, 0
    for index, char in enumerate(text):
        depth += (char in "([") - (char in ")]")
        if char == separator and depth <= 0:
            parts.append(text[start:index])
            start = index + 1
    return [*parts, text[start:]]


def merged_names(op_name: str) -> list[str]:
    """XLA calls a collective that it combined `a/(b/x:c/y)`, for `a/b/x` and `a/c/y`."""
    if op_name.endswith(")"):
        *shared, last = split_outside_brackets(op_name, "/")
        if last.startswith("(") and "/" in op_name:
            ends = split_outside_brackets(last[1:-1], ":")
            return [name for end in ends for name in merged_names("/".join([*shared, end]))]
    return [op_name]


def primitive_of(op_name: str) -> str:
    return op_name.partition("[")[0].rpartition("/")[2]
