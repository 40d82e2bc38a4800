"""`serve`."""

from argparse import Namespace

from lozenge.server.cli.arguments import settings_from
from lozenge.server.http.serving import serve
from lozenge.server.settings import Limits, ModelSettings, ServeSettings


def run(arguments: Namespace) -> None:
    serve(
        settings_from(arguments, ModelSettings),
        settings_from(arguments, ServeSettings),
        settings_from(arguments, Limits),
    )
