"""What the manual says, held against the code."""

import ast
import functools
import importlib
import re

import pytest

from marula import __version__, cli
from marula.archive.layout import FORMAT
from marula.descriptions import TASKS
from marula.protocols.routes import ROUTES
from marula.settings import Settings, variables_of
from tests.docs import manual

each_page = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)


def mentions(text, word):
    return re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", manual.prose(page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", manual.prose(page.read_text(encoding="utf-8"))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@each_page
def test_named_scripts_and_tests_exist(page):
    named = re.findall(r"(?<![\w/])(?:scripts|tests|container)/[\w/.]*\w", page.read_text(encoding="utf-8"))
    assert not [name for name in named if not (manual.ROOT / name).exists()]


def test_the_readme_lists_every_page():
    table = manual.PAGES[0].read_text(encoding="utf-8").partition("## Manual")[2]
    assert not [page for page in manual.PAGES[1:] if f"({page.relative_to(manual.ROOT)})" not in table]


def test_the_changelog_starts_with_this_release():
    sections = (manual.ROOT / "CHANGELOG.md").read_text(encoding="utf-8").split("\n## ")[1:]
    newest = next(each for each in sections if not each.startswith("Unreleased"))
    assert newest.startswith(__version__)
    assert f"(docs/archive-format.md) {FORMAT}" in newest


@functools.cache
def leaf_commands():
    """Every command's parser by its words, such as ("cache", "sync")."""
    found = {}
    for name in cli.COMMANDS:
        parser = cli.parser_of(name)
        inner = getattr(parser, "commands", None)
        found |= {(name, word): each for word, each in inner.items()} if inner else {(name,): parser}
    return found


def options_of(parser):
    return {name for parameter in parser.params for name in parameter.opts if name.startswith("-")}


@each_page
def test_marula_lines_parse(page):
    for program, *words in manual.commands(page.read_text(encoding="utf-8")):
        if program == "marula":
            depth = 1 if (words[0],) in leaf_commands() else 2
            leaf_commands()[tuple(words[:depth])].make_context(words[0], words[depth:])


@each_page
def test_commands_in_sentences_have_the_options_that_they_are_given(page):
    for line in re.findall(r"`marula ([a-z][^`]*)`", manual.prose(page.read_text(encoding="utf-8"))):
        words = line.split()
        parsers = [
            each for name, each in leaf_commands().items() if name[: len(words)] == (*words[: len(name)],)
        ]
        assert parsers, line
        assert {word for word in words if word.startswith("-")} <= options_of(parsers[0]), line


def test_every_command_has_a_page_with_all_its_options():
    texts = [page.read_text(encoding="utf-8") for page in manual.PAGES]
    missing = {}
    for words, parser in leaf_commands().items():
        title = rf"^(#+ )?`?marula {words[0]}\b"
        own = [text for text in texts if re.search(title, manual.prose(text), re.MULTILINE)]
        assert mentions("".join(own), f"marula {' '.join(words)}"), words
        options = {name for name in options_of(parser) if name.startswith("--")}
        missing[words] = min(
            ([name for name in options if not mentions(text, name)] for text in own), key=len
        )
    assert not {words: names for words, names in missing.items() if names}


def test_every_setting_and_route_is_listed():
    variables = [variable for name in Settings.model_fields for variable in variables_of(name)]
    assert not [name for name in variables if not mentions(manual.text_of("settings"), name)]
    assert not [route for route in ROUTES if f"{route}`" not in manual.text_of("api")]


@pytest.mark.parametrize(
    ("task", "page"),
    [
        ("text-generation", "text-generation"),
        ("seq2seq", "seq2seq"),
        ("text-classification", "classification"),
        ("embedding", "embeddings"),
        ("token-classification", "tagging"),
        ("question-answering", "tagging"),
        ("text-to-image", "images"),
        ("image-classification", "media"),
        ("automatic-speech-recognition", "media"),
    ],
)
def test_every_option_of_a_task_is_on_its_page(task, page):
    listed = " ".join(row[0] for row in manual.table_rows(manual.text_of(page)))
    assert not [name for name in TASKS.load(task).options.model_fields if f"`{name}`" not in listed]


# The start of a row of limits.md, and the constant that holds its figure.
LIMITS = {
    "Body, after": "protocols.body.MAX_BODY_BYTES",
    "Instances in": "protocols.body.MAX_INSTANCES",
    "JSON nesting": "protocols.body.MAX_NESTING",
    "JSON values": "protocols.body.MAX_VALUES",
    "`[` and": "protocols.body.MAX_BRACKETS",
    "`parameters`": "protocols.predict.MAX_REPEATED_BYTES",
    "The predictions": "protocols.body.MAX_REPLY_BYTES",
    "Bodies of all": "server.uploads.MAX_OPEN_BYTES",
    "An adapter's name": "adapters.root.MAX_NAME_LENGTH",
    "OpenAI's `n`, for text": "protocols.openai_base.MAX_CHOICES",
    "OpenAI's `n`, for images": "protocols.openai_images.MAX_IMAGES",
    "JSON schema": "text.schemas.MAX_SCHEMA_BYTES",
    "Properties in": "text.schemas.MAX_PROPERTIES",
    "Parts of a JSON": "text.schemas.MAX_LINKED_SUBSCHEMAS",
    "Different JSON": "text.grammar.MAX_LIVE_BYTES",
    "Tools in": "tasks.chat_options.MAX_TOOLS",
    "The grammar of": "text.answer_grammar.MAX_GRAMMAR_BYTES",
    "Tokens in `logit_bias`": "tasks.generation_options.MAX_LISTED_TOKENS",
    "Tokens that `/tokenize`": "text.prompting.MAX_COUNTED_TOKENS",
    "Stop strings": "tasks.generation_options.MAX_STOP_STRINGS",
    "A stop string": "tasks.generation_options.MAX_STOP_LENGTH",
    "`logprobs`": "tasks.generation_options.MAX_TOP_LOGPROBS",
    "A file, sent": "storage.media.MAX_MEDIA_BYTES",
    "Fetching a file": "storage.media.FETCH_SECONDS",
    "Pixels of": "storage.media.MAX_PIXELS",
    "An image's longer": "storage.media.MAX_ASPECT_RATIO",
    "Images in a chat": "text.image_prompts.MAX_IMAGES",
    "Image files": "text.image_store.MAX_FILE_BYTES",
    "`num_beams`": "tasks.seq2seq.requests.MAX_BEAMS",
    "Characters of each": "tasks.single_pass.MAX_CHARACTERS",
    "`candidate_labels`": "tasks.text_classification.zero_shot.MAX_CANDIDATES",
    "Characters of a tagged": "text.windows.MAX_WINDOWED_CHARACTERS",
    "Characters of a question": "tasks.question_answering._MAX_QUESTION_CHARACTERS",
    "Characters of an image": "tasks.text_to_image.task.MAX_PROMPT_CHARACTERS",
    "`width`": "tasks.text_to_image.task.MAX_SIDE",
    "`steps`": "tasks.text_to_image.task.MAX_STEPS",
    "A recording's samples": "storage.audio.MAX_STORED_SAMPLES",
    "A recording's length": "storage.audio.MAX_AUDIO_SECONDS",
    "Parts of a form": "protocols.forms.MAX_PARTS",
    "The model's inputs for one": "runtime.preparer.MAX_WORK_BYTES",
    "The model's inputs for all": "tasks.pipelines.bridge.MAX_HELD_BYTES",
    "A safetensors header": "weights.header.MAX_HEADER_BYTES",
    "A model's config": "weights.configs.MAX_CONFIG_BYTES",
    "Shards": "weights.shard.MAX_SHARDS",
    "Files in an archive": "archive.layout.MAX_FILES",
    "`marula.json`": "archive.layout.MAX_MANIFEST_BYTES",
    "An archive's expansion": "archive.layout.MAX_EXPANSION",
    "Prompts of": "cli.verify.MAX_PROMPTS",
    "Characters in a line": "offline.rows.MAX_ROW_CHARACTERS",
    "The list of": "upkeep.sync.MAX_LIST_BYTES",
    "Clients of": "cli.bench.MAX_CLIENTS",
    "Requests of": "cli.bench.MAX_REQUESTS",
}
UNITS = {"KiB": 2**10, "MiB": 2**20, "MB": 10**6}


def test_limits_are_those_of_the_code():
    rows, stated, real = manual.table_rows(manual.text_of("limits")), {}, {}
    for start, constant in LIMITS.items():
        (figure,) = [row[1] for row in rows if row[0].startswith(start)]
        number, unit = re.match(r"([\d,]+) ?(\w*)", figure).groups()
        stated[start] = int(number.replace(",", "")) * UNITS.get(unit, 1)
        module, _, name = constant.rpartition(".")
        real[start] = getattr(importlib.import_module(f"marula.{module}"), name)
    assert stated == real


def test_troubleshooting_quotes_real_messages():
    sources = [ast.parse(path.read_bytes()) for path in (manual.ROOT / "handler").rglob("*.py")]
    strings = [
        str(node.value) for tree in sources for node in ast.walk(tree) if isinstance(node, ast.Constant)
    ]
    said = "\n".join([*strings, (manual.ROOT / "scripts/install").read_text()])
    cells = [row[0] for row in manual.table_rows(manual.text_of("troubleshooting"))]
    messages = [found[1] for cell in cells if (found := re.fullmatch(r"(?:\d+ )?`(.*)`", cell))]
    assert len(messages) > 20
    assert not [part for message in messages for part in message.split("...") if part.strip() not in said]


def test_the_architecture_page_names_real_modules():
    package, text = manual.ROOT / "handler", manual.text_of("architecture").partition("## Layers")[2]
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", text.partition("## Tests")[0]))
    assert not [name for name in named if not any(package.rglob(name))]
    assert {f"{path.parent.name}/" for path in package.glob("*/__init__.py")} <= named
