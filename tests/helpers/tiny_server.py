"""The command line, with the tiny backend behind `serve`."""

from tiny_models import create_tiny_backend, train_tiny_classifier

from foolscope import cli
from foolscope.ui import app

if __name__ == "__main__":
    app.warm_caches = lambda _: None
    launch_app = app.launch_app
    app.launch_app = lambda _backend, **options: launch_app(create_tiny_backend(train_tiny_classifier()), **options)
    cli.main()
