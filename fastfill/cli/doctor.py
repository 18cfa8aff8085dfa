"""fastfill doctor"""

from fastfill.cli.console import show


def doctor() -> None:
    """Show which kernels, devices and extras are active, and how to get the rest."""
    from fastfill.deploy.diagnostics import diagnose

    report = diagnose()
    width = max(map(len, report))
    show("\n".join(f"{name:<{width}}  {finding}" for name, finding in report.items()))
