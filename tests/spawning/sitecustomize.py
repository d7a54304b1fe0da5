"""Makes spawn the default start method, as on macOS, in every Python that has this on its path."""

import multiprocessing.context

multiprocessing.context._default_context._default_context = multiprocessing.get_context("spawn")
