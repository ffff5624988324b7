from tests.cli.conftest import base, chat, flags  # noqa: F401
