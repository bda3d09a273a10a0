"""The table of the server's settings."""

import re
from dataclasses import dataclass

from . import value_types
from .table import setting
from .value_types import ADDRESS, BOOLEAN, COUNT, HTTP_STATUS, POSITIVE, RATE, SECONDS, TEXT, WORDS, Address, Rate

KEYSTORES = value_types.choice(
    "PKCS12", JKS=value_types.InvalidValue("convert it with `keytool -importkeystore -deststoretype PKCS12`")
)


def _host_and_port(text: str) -> str:
    """Ray's other forms of address may start a cluster, or guess at one."""
    match = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d+)", text)
    if not match or not 0 < int(match[1]) < 1 << 16:
        raise ValueError(text)
    return text


def _models(text: str) -> str:
    """A typo of one of the two words would be taken for a hub id."""
    word = value_types.closest(text, ("ALL", "NONE"), cutoff=1)
    if word and word != text.upper() and "/" not in text:
        raise value_types.InvalidValue(f"did you mean {word}?")
    return text


MODELS = value_types.ValueType("ALL, NONE or a list of models", _models, free_text=True)


@dataclass(frozen=True)
class ServerSettings:
    inference_address: Address = setting("inference_address", ADDRESS, Address("http", "127.0.0.1", 8080))
    """Where to serve. Port 0 picks a free one."""
    management_address: Address | None = setting("management_address", ADDRESS, None, safeguard=True)
    """Where to serve `/models`. Unset: the inference address."""
    model_store: str = setting("model_store", TEXT, "models")
    """A directory of model directories, or one model's own."""
    load_models: str = setting("load_models", MODELS, "ALL")
    """`ALL`, `NONE`, or a list of `[name[:version[:engine[:devices]]]=]URL`."""
    state_dir: str | None = setting("state_dir", TEXT, None)
    """Where the management API's changes are [kept across restarts](operations.md#saved-state). Unset: nowhere."""
    download_dir: str | None = setting("download_dir", TEXT, None)
    """Where [downloads and unpacked archives](sources.md) go. Unset: the user's cache."""
    max_unpacked_size_mb: int = setting("max_unpacked_size_mb", POSITIVE, 500_000, safeguard=True)
    """The most that one archive or S3 prefix may take on disk."""
    packed_cache_dir: str | None = setting("packed_cache_dir", TEXT, None)
    """Where [packed weights and compiled kernels](many-models.md#starting-quickly) go. Unset: `$ROLLSERVE_PACKED_DIR`,
    else the user's cache."""
    packed_cache_size_mb: int = setting("packed_cache_size_mb", COUNT, 100_000)
    """The most that they take. With 0 nothing is kept."""
    prefix_cache_dir: str | None = setting("prefix_cache_dir", TEXT, None)
    """Where the [prefix cache outlives its worker](many-models.md#prefixes-on-disk). Unset: nowhere."""
    prefix_cache_size_mb: int = setting("prefix_cache_size_mb", POSITIVE, 10_000)
    """The most that it takes, for all models together."""
    memory_budget_mb: int | None = setting("memory_budget_mb", POSITIVE, None)
    """The memory that all CPU workers [share](many-models.md#models-on-demand). Unset: what is free."""
    spare_process: bool = setting("spare_process", BOOLEAN, True)
    """Keep one process that has done its imports, so that the next worker starts sooner."""
    offline: bool = setting("offline", BOOLEAN, False, variables=("DJL_OFFLINE",), safeguard=True)
    """Contact neither the hub, nor a web server, nor a package index. S3 is still read."""
    wait_model_loading: bool = setting("wait_model_loading", BOOLEAN, False)
    """Keep the port closed until the startup models can serve."""
    allow_multi_status: bool = setting("allow_multi_status", BOOLEAN, False)
    """`/ping` gives 207 instead of 503 while models load."""
    fail_fast: bool = setting("fail_fast", BOOLEAN, False)
    """Exit with status 137 when a model passes its `retry_threshold`."""
    health_check_override: bool = setting("health_check_override", BOOLEAN, False)
    """Replace workers for ever, whatever `retry_threshold` says."""
    shutdown_timeout: float = setting("shutdown_timeout", SECONDS, 23)
    """Time that running work gets after SIGTERM."""
    ray_address: str | None = setting(
        "ray_address", value_types.ValueType("the host:port of a Ray cluster's head", _host_and_port), None
    )
    """Run the workers on this [Ray cluster](clusters.md). Unset: on this machine."""

    sagemaker_runtime: bool = setting("sagemaker_runtime", BOOLEAN, False)
    """Serve `/endpoints/{name}/...` as [SageMaker's runtime](sagemaker.md) does."""
    sagemaker_batch: bool = setting("sagemaker_batch", BOOLEAN, False, variables=("SAGEMAKER_BATCH",))
    """Treat JSON bodies as lines of a batch transform."""
    sagemaker_multi_model: bool = setting("sagemaker_multi_model", BOOLEAN, False, variables=("SAGEMAKER_MULTI_MODEL",))
    """Serve a multi-model endpoint."""

    max_request_size: int = setting(
        "max_request_size", POSITIVE, 64 << 20, overrides=("SAGEMAKER_MAX_REQUEST_SIZE",), safeguard=True
    )
    """Bytes in a request's body."""
    request_read_timeout: float = setting("request_read_timeout", SECONDS, 60)
    """Time that a client has to send its request."""
    response_write_timeout: float = setting("response_write_timeout", SECONDS, 60)
    """Time that a client may read nothing of its reply."""
    deferred_result_ttl: float = setting("deferred_result_ttl", SECONDS, 600)
    """How long a finished deferred result is kept."""
    deferred_result_memory_mb: int = setting("deferred_result_memory_mb", POSITIVE, 256)
    """Memory for all deferred results."""
    response_store_memory_mb: int = setting("response_store_memory_mb", COUNT, 128)
    """Memory for the [responses](responses.md#continuing-a-response) that later ones may continue. 0 keeps none."""

    api_key: str | None = setting("api_key", TEXT, None, secret=True, safeguard=True)
    """The bearer token for every route but `/ping`."""
    api_keys_file: str | None = setting("api_keys_file", TEXT, None, safeguard=True)
    """A TOML file of [named keys](clients.md#named-keys), each with its models and limits."""
    management_api_key: str | None = setting("management_api_key", TEXT, None, secret=True, safeguard=True)
    """The bearer token for management. Unset: `api_key`."""
    allowed_model_urls: tuple[str, ...] = setting("allowed_model_urls", WORDS, ())
    """Directories, URL prefixes, and hub ids such as `org/*`, that `POST /models` may load from, beside the store and
    `/opt/ml`."""
    allowed_hosts: tuple[str, ...] = setting("allowed_hosts", WORDS, ())
    """Host names under which management is served, beside `localhost` and IP addresses."""
    allow_request_handler_override: bool = setting(
        "allow_request_handler_override", BOOLEAN, False, variables=("ALLOW_REQUEST_HANDLER_OVERRIDE",)
    )
    """Let a request's `handler` header name the function to call."""
    cors_allowed_origin: str | None = setting("cors_allowed_origin", TEXT, None)
    """Sent as `Access-Control-Allow-Origin`."""
    cors_allowed_methods: str | None = setting("cors_allowed_methods", TEXT, None)
    """Sent as `Access-Control-Allow-Methods`."""
    cors_allowed_headers: str | None = setting("cors_allowed_headers", TEXT, None)
    """Sent as `Access-Control-Allow-Headers`."""
    private_key_file: str | None = setting("private_key_file", TEXT, None)
    """PEM key for an `https` address."""
    certificate_file: str | None = setting("certificate_file", TEXT, None)
    """PEM certificate chain. With no key and no keystore, one is self-signed."""
    keystore: str | None = setting("keystore", TEXT, None)
    """A PKCS12 file; it wins over the PEM files."""
    keystore_pass: str = setting("keystore_pass", TEXT, "changeit", secret=True)
    """The keystore's password."""
    keystore_type: str = setting("keystore_type", KEYSTORES, "PKCS12")
    """Java's own JKS format is not read."""

    error_rate_wlm: Rate | None = setting("error_rate_wlm", RATE, None)
    """Queue and worker errors beyond which `/ping` fails until a restart."""
    error_rate_server: Rate | None = setting("error_rate_server", RATE, None)
    """The same for other 5xx errors and failed generations."""
    error_rate_any: Rate | None = setting("error_rate_any", RATE, None)
    """The same for both together."""
    bad_request_http_code: int = setting("bad_request_http_code", HTTP_STATUS, 400)
    """The status of a bad request."""
    wlm_error_http_code: int = setting("wlm_error_http_code", HTTP_STATUS, 503)
    """The status when no worker can serve."""
    throttle_error_http_code: int = setting("throttle_error_http_code", HTTP_STATUS, 503)
    """The status when the queue is full."""
    server_error_http_code: int = setting("server_error_http_code", HTTP_STATUS, 500)
    """The status of the server's own faults."""

    request_id_header_key: str = setting("request_id_header_key", TEXT, "x-request-id")
    """The header that supplies a request's id."""
    access_log: str = setting("access_log", value_types.choice("text", "json", "off"), "text")
    """The form of the line logged for each request."""
    otlp_traces_endpoint: str | None = setting("otlp_traces_endpoint", value_types.OTLP_ENDPOINT, None)
    """The collector that is sent OpenTelemetry traces, by OTLP over HTTP. Unset: there are none."""
    log_level: str | None = setting("log_level", value_types.LOG_LEVEL, None)
    """The least level that is logged. Unset: what `logging_config` says, or `info`."""
    logging_config: str | None = setting("logging_config", TEXT, None)
    """A YAML file for Python's `dictConfig`. Unset: `conf/logging.yaml`, if there is one."""

    @property
    def uses_tls(self) -> bool:
        return any(one and one.scheme == "https" for one in (self.inference_address, self.management_address))
