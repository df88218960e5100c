"""The settings that a cluster shows to its clients, so that a measurement can record what it measured."""

from cluster.config.settings import DECLARATIONS, Settings

# These say where things are, or change with a rollout. None of them explains a measurement.
_LEFT_OUT = {
    *("model", "revision", "served_model_name", "model_aliases", "tokenizer", "chat_template"),
    *("host", "http_port", "grpc_port", "tls_cert", "tls_key", "allowed_origins"),
    *("ray_address", "interface", "otlp_traces_endpoint", "kv_disk"),
}


def public_settings(settings: Settings) -> dict[str, str]:
    """Values are spelt as in a config file. A setting that Baton chooses by itself is absent."""
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, declared in DECLARATIONS.items()
        if not (declared.secret or name in _LEFT_OUT) and (value := getattr(settings, name)) is not None
    }
