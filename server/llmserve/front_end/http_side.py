"""The HTTP-and-text side, built in the same way whichever process holds it."""

from llmserve.api.app import create_app
from llmserve.api.gateway import Gateway
from llmserve.api.server import Server, make_server
from llmserve.front_end.messages import Site
from llmserve.text.model_text import ModelText


class HttpSide:
    """Loads the tokenizer and the template, which need not wait for the instances."""

    def __init__(self, site: Site) -> None:
        self.site, settings = site, site.settings
        self._text = ModelText(
            site.model_dir, settings.chat_template, settings.allow_control_tokens
        )

    def server(self, gateway: Gateway) -> Server:
        site = self.site
        app = create_app(gateway, self._text, site.model_name, site.settings)
        return make_server(app, site.settings)
