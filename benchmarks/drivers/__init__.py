"""Programs that time a library in process. They run in the library's environment, so they import little."""
