import base64
import gzip
import io

import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image

from marula.errors import BadRequest, UsageError
from marula.settings import load_settings
from marula.storage import media
from marula.storage.media import MediaReader
from tests.loopback import Site


@pytest.fixture
def site():
    with Site() as server:
        yield server


def saved(mode="RGB", format="PNG", **options):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 9, 4), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, format, **options)
    return base64.b64encode(file.getvalue()).decode()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(format="JPEG", exif=exif)


@pytest.mark.parametrize(
    "text",
    [saved("RGBA"), saved("L"), saved("LA"), saved("P", "GIF"), saved("CMYK", "JPEG"), turned()],
    ids=len,
)
def test_an_image_is_what_transformers_loads(text):
    assert np.array_equal(MediaReader().image(text, "image"), load_image(text))


def test_base64_is_read_however_it_is_written():
    data = bytes(range(256))
    for text in (
        f"data:image/png;base64,{base64.b64encode(data).decode()}",
        f" DATA:audio/webm;codecs=opus;BASE64,{base64.b64encode(data).decode()}\n",
        base64.encodebytes(data).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(data).decode().rstrip("="),
    ):
        assert MediaReader().read(text, "file") == data


@pytest.mark.parametrize(
    ("text", "reason"),
    [("cat.png", "neither base64"), ("", "no image"), ("aGVsbG8=", "no image"), (saved()[:120], "cut short")],
)
def test_what_is_no_image_is_refused(text, reason):
    with pytest.raises(BadRequest, match=f"^image: .*{reason}"):
        MediaReader().image(text, "image")


def test_pixels_are_counted_before_decoding(monkeypatch):
    monkeypatch.setattr(media, "MAX_PIXELS", 53)
    with pytest.raises(BadRequest, match="limit of 53 pixels"):
        MediaReader().image(saved()[:120], "image")


def test_a_thin_image_is_refused():
    Image.new("L", (201, 1)).save(file := io.BytesIO(), "PNG")
    with pytest.raises(BadRequest, match="over 200 times"):
        media.decode_image(file.getvalue(), "image")


def test_only_whole_segments_of_a_prefix_are_fetched(site):
    site.pages = {"/open/a": (200, b"a"), "/open/moved": (302, b"", {"Location": "a"})}
    reader = MediaReader(f"gs://bucket/other, {site.url}/open/")
    assert reader.read(f"{site.url}/open/moved?token=1", "file") == b"a"
    site.asked.clear()
    with Site() as other:
        paths = [
            "/opened/a",
            "/open/../a",
            "/open/%2e%2E/a",
            "/open/..%2fa",
            "/open/..;/a",
            "/open/..%00/a",
            "/open\\..\\a",
            "/",
        ]
        addresses = [site.url + path for path in paths]
        addresses += [f"{other.url}/open/a", f"{site.url}@{other.url.removeprefix('http://')}/open/a"]
        for address in addresses:
            with pytest.raises(BadRequest, match="MARULA_MEDIA_PREFIXES"):
                reader.read(address, "file")
        with pytest.raises(BadRequest, match="MARULA_MEDIA_PREFIXES"):
            MediaReader().read(f"{site.url}/open/a", "file")
        site.pages["/open/out"] = (302, b"", {"Location": f"{other.url}/open/a"})
        with pytest.raises(BadRequest, match="redirect is under none"):
            reader.read(f"{site.url}/open/out", "file")
        assert (site.asked, other.asked) == (["/open/out"], [])


def test_a_fetch_has_limits(site, monkeypatch):
    monkeypatch.setattr(media, "MAX_MEDIA_BYTES", 2**20)
    site.pages = {
        "/large": (200, bytes(2**20 + 1)),
        "/zipped": (200, gzip.compress(bytes(2**22)), {"Content-Encoding": "gzip"}),
        "/loop": (302, b"", {"Location": "/loop"}),
    }
    reader = MediaReader(site.url)
    for path, reason in {
        "large": "1 MiB",
        "zipped": "1 MiB",
        "loop": "redirects",
        "none": "HTTP 404",
    }.items():
        with pytest.raises(BadRequest, match=reason):
            reader.read(f"{site.url}/{path}", "file")
    monkeypatch.setattr(media, "FETCH_SECONDS", 0.05)
    site.answer = lambda exchange: exchange.begin(200, 10)
    with pytest.raises(BadRequest, match=r"more than 0\.05 seconds"):
        reader.read(f"{site.url}/stalled", "file")


def test_a_bucket_object_is_read_under_its_prefix(gcs):
    reader = MediaReader("gs://bucket/open")
    assert reader.read(gcs.put("gs://bucket/open/a #1", b"one"), "file") == b"one"
    assert reader.read(gcs.put("gs://bucket/open/zipped", b"two", gzipped=True), "file") == b"two"
    for name in ("opened/a", "open?a", "open#a"):
        with pytest.raises(BadRequest, match="MARULA_MEDIA_PREFIXES"):
            reader.read(gcs.put(f"gs://bucket/{name}", b"three"), "file")
    with pytest.raises(BadRequest, match="no such object"):
        reader.read("gs://bucket/open/none", "file")


@pytest.mark.parametrize("prefix", ["*", "/data", "https://", "file:///data", "gs://bucket/*"])
def test_a_prefix_that_is_none_is_refused_at_the_start(prefix):
    with pytest.raises(UsageError, match=r"MARULA_MEDIA_PREFIXES: .* is not a prefix"):
        load_settings(environ={"MARULA_MEDIA_PREFIXES": prefix})
