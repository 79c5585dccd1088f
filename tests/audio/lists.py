"""One set of recordings, and the ways in which people list it."""

import unicodedata
from pathlib import Path

FILES = ["alto/take 1.wav", "alto/がっき, é.FLAC", "bass/take 1.wav", "bass/v1.2/#3.Wav"]
NAMES = [file.rpartition(".")[0] for file in FILES]


def _lines(form, end="\n", files=FILES):
    return "".join(
        form.format(file=file, index=index, cwd=Path.cwd()) + end for index, file in enumerate(files)
    )


# By the list's path, its text. The recordings are in songs/.
FORMS = {
    "clean.txt": lambda: _lines("songs/{file}"),
    "absolute.txt": lambda: _lines("{cwd}/songs/{file}"),
    "songs/beside.txt": lambda: _lines("./{file}"),
    "lists/above.txt": lambda: _lines("../songs/{file}"),
    "lists/from_working_folder.txt": lambda: _lines("songs/{file}"),
    "no_extension": lambda: _lines("songs/{file}").rstrip(),
    "notepad.TXT": lambda: "\ufeff" + _lines("songs/{file}", "\r\n").replace("/", "\\"),
    "old_mac.txt": lambda: _lines("songs/{file}", "\r"),
    "untidy.txt": lambda: "# takes\n\n#songs/old.wav\n" + _lines("  songs/{file}\t ", "\n \n"),
    "from_find.txt": lambda: "songs/.DS_Store\nsongs/alto/._take 1.wav\n" + _lines("songs/{file}"),
    "twice_and_backwards.txt": lambda: _lines("songs/{file}", files=FILES[::-1] * 2),
    "decomposed.txt": lambda: unicodedata.normalize("NFD", _lines("songs/{file}")),
    "lyrics.list": lambda: _lines('songs/{file}|singer|"la, la.wav|'),
    "empty_lyrics.txt": lambda: _lines("songs/{file} | "),
    "tabs.tsv": lambda: "path\ttext\n" + _lines("songs/{file}\tla la"),
    "sheet.csv": lambda: "Takes,\nfile_name,text\n" + _lines('"songs/{file}",la') + ",\n",
    "semicolons.csv": lambda: _lines("songs/{file};la"),
    "ids.csv": lambda: "ID,Path,text\n" + _lines('id{index},"songs/{file}",la; la'),
    "last_ids.csv": lambda: "path,id\n" + _lines('"songs/{file}",id{index}'),
    "prompts_and_ids.csv": lambda: (
        "id,prompt,path\n" + _lines(f'id{{index}},songs/{FILES[0]},"songs/{{file}}"')
    ),
    "joined_ids.csv": lambda: (
        "id,path\n" + _lines('id{index},"songs/{file}"', files=FILES[:3]) + f"path,id\nsongs/{FILES[3]},id3\n"
    ),
    "singers.txt": lambda: _lines("alto|songs/{file}|la"),
    "wav.scp": lambda: _lines("id{index} songs/{file}"),
    "lists/WAV.SCP": lambda: "\ufeff" + _lines(' id{index}\t "{cwd}/songs/{file}" ', "\r\n\r\n"),
}


def write_list(name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(FORMS[name]().encode())
    return name
