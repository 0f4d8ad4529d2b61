"""What the plugin adds to vLLM's front-end process."""

SEAMS: tuple[str, ...] = ()


def install() -> None:
    """Wrap the front end's seams."""


def install_core() -> None:
    """Guard the engine core against front ends that skip `install`."""
