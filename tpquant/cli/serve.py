"""`tpquant serve`"""

import functools
import importlib
import re
import sys
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from torch.distributed.device_mesh import DeviceMesh

from tpquant.checkpoint.io.hub import Repository
from tpquant.checkpoint.io.json_files import read_json
from tpquant.checkpoint.load import load
from tpquant.cli import common, prompts
from tpquant.cli.sharding import ExpertParallel, PlanOption, Sharding, sharding_of
from tpquant.comm.agreement import failing_together
from tpquant.comm.group import group_of
from tpquant.launch import launcher, torchrun
from tpquant.launch.devices import Device
from tpquant.server import address

_LOOKUP = "lookup"


class Job(NamedTuple):
    repository: Repository
    quant: str | None
    exact: bool
    dtype: common.Dtype | None
    kv_dtype: common.KVDtype | None
    sharding: Sharding
    draft: Repository | str | None
    templates: dict[str, Any]  # that replace the tokenizer's own
    where: address.Address | None
    options: Any


def serve(
    model: common.Model,
    tp: Annotated[int | None, typer.Option(min=1, help="Ranks to start.", show_default="1, or torchrun's")] = None,
    quant: Annotated[
        str | None,
        typer.Option(metavar="PRESET", help=common.PRESET_NAMES, show_default="int8-exact, or the checkpoint's"),
    ] = None,
    exact: Annotated[
        bool | None,
        typer.Option(help="Refuse what cannot give the same bits under any load.", show_default="on without --quant"),
    ] = None,
    host: Annotated[str, typer.Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="TPQUANT_API_KEY", help="Clients must send it as a bearer token.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What clients call the model.", show_default="MODEL")] = None,
    max_batch: Annotated[int, typer.Option(min=1, help="How many sequences run at a time.")] = 32,
    max_queue: Annotated[int, typer.Option(min=1, help="How many may run or wait, before requests get 429.")] = 1024,
    cache_tokens: Annotated[
        int | None, typer.Option(min=1, help="The KV cache's size.", show_default="up to half of the memory")
    ] = None,
    draft: Annotated[
        str | None, typer.Option(help="For speculative decoding: lookup, or a small model.", show_default=False)
    ] = None,
    weights_dir: Annotated[
        Path | None, typer.Option(help="Let clients load new weights from inside this folder.", show_default=False)
    ] = None,
    chat_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Jinja template.", show_default="the tokenizer's")
    ] = None,
    response_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="How to parse replies, in JSON.", show_default="the tokenizer's")
    ] = None,
    dtype: common.DtypeByDevice = None,
    kv_dtype: common.KVDtypeOption = None,
    device: common.DeviceOption = Device.auto,
    threads: common.Threads = None,
    revision: common.Revision = None,
    subfolder: common.Subfolder = "",
    plan: PlanOption = None,
    expert_parallel: ExpertParallel = False,
) -> None:
    """Serve a model over OpenAI's HTTP API, with the same answers under any load and on any number of ranks."""
    exact = quant is None if exact is None else exact
    common.check_preset(quant, exact)
    where = address.checked_address(host, port, api_key) if torchrun.gets_results() else None
    if weights_dir and not (weights_dir := weights_dir.expanduser().absolute()).is_dir():
        raise ValueError(f"--weights-dir {weights_dir} is not a folder")
    sharding, server = sharding_of(plan, expert_parallel), _import_server()
    templates = {"chat_template": _chat_template_in(chat_template.expanduser())} if chat_template else {}
    templates |= (
        {"response_template": _response_template_in(response_template.expanduser())} if response_template else {}
    )
    repository = common.fetch(model, revision, subfolder)
    drafter = draft if draft in (None, _LOOKUP) else common.fetch(str(draft), None)
    options = server.Options(common.as_typed(name or model), api_key, max_batch, max_queue, cache_tokens, weights_dir)
    job = Job(repository, quant, exact, dtype, kv_dtype, sharding, drafter, templates, where, options)
    launcher.run(functools.partial(_serve, job), tp, threads, device, forwards_sigterm=True)


def _chat_template_in(path: Path) -> Any:
    from transformers.utils.chat_template_utils import render_jinja_template

    template, probe = prompts.read_text(path), "A question."
    if re.match(r'\s*\{\s*"', template):
        raise ValueError(f"{path} is JSON; --chat-template takes a file with only the Jinja text")
    try:
        chat = [{"role": "user", "content": probe}]
        (text,), _ = render_jinja_template([chat], chat_template=template, bos_token="", eos_token="")
    except Exception as error:
        raise ValueError(f"{path} does not work as a chat template: {error}") from None
    if probe not in text:
        raise ValueError(f"{path} does not work as a chat template: it leaves out a user's message")
    return template


def _response_template_in(path: Path) -> Any:
    from transformers.utils.chat_parsing import ResponseParser

    template = read_json(path)
    try:
        ResponseParser(template, prefix="")
    except Exception as error:
        raise ValueError(f"{path} does not work as a response template: {error}") from None
    if "content" not in template["fields"]:
        raise ValueError(f'{path} has no field named "content", so every reply would be empty')
    return template


def _import_server() -> Any:
    try:
        return importlib.import_module("tpquant.server.main")
    except ModuleNotFoundError as error:
        raise ImportError(f"serving needs {error.name}; install it with: pip install 'tpquant[serve]'") from None


def _serve(job: Job, mesh: DeviceMesh) -> None:
    group, dtype = group_of(mesh), common.dtype_on(mesh.device_type, job.dtype)
    with failing_together(group):  # before the slow part
        listener = address.listen(job.where) if job.where and group.rank == 0 else None
        tokenizer = common.load_tokenizer(job.repository)
        for name, template in job.templates.items():
            setattr(tokenizer, name, template)
        if isinstance(job.draft, Repository) and common.load_tokenizer(job.draft).get_vocab() != tokenizer.get_vocab():
            raise ValueError(f"the draft {job.draft} has another tokenizer than {job.repository}")
    preset = common.preset_for(job.repository, job.quant, job.exact)
    is_as_stored = preset is None or common.is_quantized(job.repository)
    model = load(job.repository, mesh, preset, dtype.torch, exact=job.exact and is_as_stored, **job.sharding._asdict())
    draft: Any = job.draft
    if isinstance(draft, Repository):
        draft = load(draft, mesh, None if common.has_own_quantization(draft) else "int8-exact", dtype.torch)

    def announce(served: Any, fingerprint: str) -> None:
        assert listener is not None
        promise = "exact" if served.details["exact"] else "NOT exact: replies vary with the load"
        facts = f"{promise}; {served.details['kv_dtype']} cache; context of {served.context}; {fingerprint}"
        print(f"serving {served.name} at {address.url_of(listener)}/v1 ({facts})", file=sys.stderr, flush=True)

    kv_dtype = common.kv_dtype_for(model, dtype, job.kv_dtype)
    _import_server().serve(model, tokenizer, job.repository, draft, kv_dtype, group, listener, job.options, announce)
