"""`llmserve up`, from a checked plan onwards: start it, say what was verified, show how it runs."""

import contextlib
import os
import signal

from rich.console import Console

from llmserve import logs
from llmserve.api.settings import HttpSettings
from llmserve.cli.conversion_bar import conversion_progress
from llmserve.hub import fetch_model
from llmserve.launcher.backends import check_backend
from llmserve.launcher.fleet import Fleet
from llmserve.launcher.port import reserve
from llmserve.launcher.threads import confine
from llmserve.router.recording import Recording
from llmserve_planner.plan import Plan


def serve(plan: Plan, settings: HttpSettings) -> None:
    """Serve until Ctrl-C or SIGTERM."""
    # Names and error messages are shown as they are, never read as markup.
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    logs.configure(console, settings)
    record_trace = settings.record_trace
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(reserve(settings.host, settings.port))
        recording = cleanup.enter_context(Recording(record_trace)) if record_trace else None
        if recording:
            console.print(f"Recording requests' times and lengths to {record_trace}")
        check_backend(plan)
        model_dir = fetch_model(plan.model)
        with conversion_progress(console, plan.weights) as on_progress:
            fleet = Fleet(plan, model_dir, on_progress)
        cleanup.callback(fleet.close)
        for index in range(len(plan.instances)):
            fleet.spawn(index)
        if plan.front_end_cpus:
            confine(os.getpid(), plan.front_end_cpus)

        # These take a second to import, which the instances spend loading.
        import uvloop

        from llmserve.api.app import create_app
        from llmserve.cli.live_figures import show_figures
        from llmserve.front_end.local import LocalGateway
        from llmserve.launcher import http_server
        from llmserve.router.router import Router
        from llmserve.text.model_text import ModelText

        name = settings.served_model_name or plan.model
        text = ModelText(model_dir, settings.chat_template, settings.allow_control_tokens)
        router = Router(plan, name, recording)
        uvloop.run(
            http_server.run(
                fleet,
                router,
                lambda: create_app(LocalGateway(router), text, name, settings),
                settings,
                listener,
                lambda url: show_figures(console, router.status, url, plan.front_end_cpus),
            )
        )
