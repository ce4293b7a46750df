import pytest

from gemma4_ft.conversation import Media, Result

ANSWER = {"role": "assistant", "content": "A cat."}
CAT, DOG, PURR = Media("image", "cat.png"), Media("image", "dog.png"), Media("audio", "purr.wav")


def asking(content, **columns):
    return {"messages": [{"role": "user", "content": content}, ANSWER], **columns}


@pytest.mark.parametrize(
    ("part", "media"),
    [
        ({"type": "image_url", "image_url": {"url": "cat.png"}}, CAT),
        ({"type": "input_image", "image_url": "data:image/png;base64,AAEC"}, Media("image", b"\0\1\2")),
        ({"type": "image", "source": {"type": "base64", "data": "AAEC"}}, Media("image", b"\0\1\2")),
        ({"type": "image", "path": "cat.png"}, CAT),
        ({"type": "audio_url", "value": "purr.wav"}, PURR),
        ({"type": "input_audio", "input_audio": {"data": "AAE=", "format": "wav"}}, Media("audio", b"\0\1")),
    ],
)
def test_content_parts_of_every_dialect_give_media(read, part, media):
    assert read(asking([part, {"type": "text", "text": "What?"}])).messages[0].content == (media, "What?")


def test_gemini_blobs_are_told_apart_by_their_type(read):
    parts = [
        {"fileData": {"mimeType": "audio/wav", "fileUri": "purr.wav"}},
        {"inline_data": {"mime_type": "image/png", "data": "_w"}},
    ]
    assert read([{"parts": parts}, ANSWER]).messages[0].content == (PURR, Media("image", b"\xff"))


@pytest.mark.parametrize(
    "content",
    [
        "<image>or<audio><|image|>",
        [{"type": "image"}, {"type": "text", "text": "or"}, {"type": "audio"}, {"type": "image"}],
    ],
)
def test_columns_fill_markers_in_order(read, content):
    record = asking(content, images=["cat.png", {"path": "dog.png", "bytes": None}], audios="purr.wav")
    assert read(record).messages[0].content == (CAT, "or", PURR, DOG)


def test_markers_in_a_record_without_media_stay_text(read):
    assert read(asking("What is <image>?", images=[])).messages[0].content == "What is <image>?"


def test_a_marker_that_repeats_a_part_is_removed(read):
    content = [{"type": "image", "image": "cat.png"}, {"type": "text", "text": "<image>What?"}]
    assert read(asking(content)).messages[0].content == (CAT, "What?")


def test_a_plain_table_needs_no_markers(read):
    record = {"question": "What?", "answer": "A cat.", "image": "cat.png", "audio": "purr.wav"}
    assert read(record).messages[0].content == (CAT, "What?", PURR)


def test_a_tool_result_can_hold_an_image(read):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look"}}]}
    seen = {"role": "tool", "content": [{"type": "text", "text": "ok"}, {"type": "image", "image": "cat.png"}]}
    conversation = read([{"role": "user", "content": "Look."}, call, seen, ANSWER])
    assert conversation.steps[0].results == [Result("look", "ok", (CAT,))]


def test_formatted_text_takes_its_media_from_the_columns(read):
    text = "<|turn>user\n<|audio|><|image|>What?<turn|>\n<|turn>model\nA cat.<turn|>\n"
    assert read({"text": text, "images": ["cat.png"], "audios": ["purr.wav"]}).messages[0].content == (
        PURR,
        CAT,
        "What?",
    )


def test_image_columns_of_datasets_arrive_undecoded(read_all):
    import datasets

    features = datasets.Features(
        question=datasets.Value("string"), answer=datasets.Value("string"), image=datasets.Image()
    )
    table = {"question": ["What?"], "answer": ["A cat."], "image": [{"bytes": b"no picture", "path": "x.png"}]}
    dataset = datasets.Dataset.from_dict(table).cast(features)
    for source in (dataset, dataset.to_iterable_dataset()):
        assert read_all(source)[0].messages[0].content == (Media("image", b"no picture"), "What?")


@pytest.mark.parametrize(
    ("record", "code"),
    [
        (asking("<image><image>", images=["cat.png"]), "media-count"),
        (asking("<image>", images=["cat.png", "dog.png"]), "media-count"),
        (asking("What?", images=["cat.png"]), "media-count"),
        (asking([{"type": "image"}]), "media-count"),
        (asking("<video>", videos=["cat.mp4"]), "video"),
        (asking([{"type": "video_url", "video_url": {"url": "cat.mp4"}}]), "video"),
        (asking("<image>", images=["data:image/png;base64,???"]), "bad-media"),
        (asking([{"type": "input_image", "file_id": "f"}]), "bad-media"),
    ],
)
def test_media_faults_are_errors(codes, record, code):
    assert codes(record) == [code]
