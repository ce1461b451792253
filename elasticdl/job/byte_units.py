"""The units in which users write sizes: 512Mi, 8GiB, 2T."""

_PREFIXES = {f"{letter}i": 1024**power for power, letter in enumerate("KMGT", 1)}
_PREFIXES |= {letter: 1000**power for power, letter in enumerate("KMGT", 1)}

BYTE_UNITS = _PREFIXES | {f"{prefix}B": scale for prefix, scale in _PREFIXES.items()}
