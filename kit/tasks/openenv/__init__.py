"""OpenEnv: training against its servers, and serving the kit's tasks."""
