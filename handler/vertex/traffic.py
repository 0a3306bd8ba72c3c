"""Traffic splits: whole percentages by deployment id, which add up to 100 or are empty."""


def others(split: dict[str, int], *ids: str) -> dict[str, int]:
    """The deployments that take traffic, apart from these."""
    return {each: share for each, share in split.items() if share and each not in ids}


def scaled(split: dict[str, int], total: int) -> dict[str, int]:
    """The same proportions, adding up to `total`. What rounding leaves goes to the largest remainders."""
    whole = sum(split.values())
    shares = {each: share * total // whole for each, share in split.items()}
    by_remainder = sorted(split, key=lambda each: -(split[each] * total % whole))
    for each in by_remainder[: total - sum(shares.values())]:
        shares[each] += 1
    return others(shares)


def with_share(split: dict[str, int], deployment: str, share: int) -> dict[str, int]:
    """Give one deployment its share, and the rest to those that have traffic now. Alone, it gets all."""
    rest = others(split, deployment)
    return scaled(rest, 100 - share) | {deployment: share if rest else 100}
