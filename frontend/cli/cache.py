"""`frontend cache`."""

from collections import Counter

import typer

from frontend.inspection.text import printable
from frontend.runtime import disk_cache


def show(context: typer.Context) -> None:
    """Show the folder of compiled kernels, tuning records and plans, or clear it. FRONTEND_CACHE_DIR moves it.

    Example: frontend cache
    """
    if context.invoked_subcommand is None:
        typer.echo(describe_cache())


def clear() -> None:
    """Delete the compiled kernels, tuning records and plans. Other files in the folder stay.

    Example: frontend cache clear
    """
    before = describe_cache()
    for path in disk_cache.entries():
        path.unlink(missing_ok=True)
    typer.echo(f"Cleared {before}")


def describe_cache() -> str:
    sizes = disk_cache.entries()
    counts, megabytes = Counter(path.suffix for path in sizes), sum(stat.st_size for stat in sizes.values()) / 1e6
    content = f"{counts['.cubin']:,} kernel(s) and {counts['.json']:,} tuning record(s)"
    content += f", with {counts['.pickle']:,} graph(s) and plan(s) of torch.compile" * bool(counts[".pickle"])
    return f"{printable(str(disk_cache.folder()))}: {content}, {megabytes:,.1f} MB"
