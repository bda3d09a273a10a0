import pytest

from rollserve.urls import hide_credentials, is_under


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("get https://me:pw@host:8/m.zip?sig=1&x=2: it failed", "get https://***@host:8/m.zip?***: it failed"),
        ("'http://token@host/a?next=https://b/c&sig=1'", "'http://***@host/a?***'"),
        ("a=http://u:p@one/a.zip,b=s3://k:s/+@two/b", "a=http://***@one/a.zip,b=s3://***@two/b"),
        ("https://host/m?mail=a@b&sig=1", "https://host/m?***"),
        ("https://host?mail=a@b&sig=1", "https://***"),
        ("https://host:8080/pkg@1.0/m.zip or what? me@host", None),
        ("s3://bucket/run@3/", None),
    ],
)
def test_credentials_are_hidden(text, shown):
    assert hide_credentials(text) == hide_credentials(hide_credentials(text)) == (shown or text)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://files.example/models/m.zip?sig=../x", True),
        ("https://me:pw@FILES.example:443/models/a/m..zip", True),
        ("https://files.example/models-private/m.zip", False),
        ("https://files.example.other.example/models/m.zip", False),
        ("https://files.example@other.example/models/m.zip", False),
        ("https://other.example#@files.example/models/m.zip", False),
        ("https://files.example:8443/models/m.zip", False),
        ("https://files.example:x/models/m.zip", False),
        ("http://files.example/models/m.zip", False),
        *[
            (f"https://files.example/models/{climb}m.zip", False)
            for climb in ("../", "%2e%2E/", "..%2f", "%252e%252e/", "..\\", "..;x/", ".\t./")
        ],
    ],
)
def test_a_url_under_a_prefix(url, allowed):
    assert is_under(url, "https://files.example/models") == is_under(url, "https://files.example/models/") == allowed


def test_an_s3_key_under_a_prefix():
    keys = ("bucket/ok", "bucket/ok/m", "bucket/ok?x", "bucket/%6fk/m", "bucket/ok/../m", "bucket2/ok", "BUCKET/ok")
    assert [key for key in keys if is_under(f"s3://{key}", "s3://bucket/ok/")] == ["bucket/ok", "bucket/ok/m"]
    assert is_under("s3://bucket/any", "s3://bucket")
