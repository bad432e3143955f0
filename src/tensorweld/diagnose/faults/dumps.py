"""Writes a program to files as each stage left it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from tensorweld.diagnose.faults.descriptions import describe, place_of_decision
from tensorweld.diagnose.sources import TensorNames, op_name
from tensorweld.files import write_files
from tensorweld.ir.module import Graph
from tensorweld.ir.opt_bisect import OptBisect
from tensorweld.ir.printer import format_graph
from tensorweld.ir.step_printer import format_kernel
from tensorweld.ir.steps import Block, Branch, Call, Demand, Kernel, Loop, Program, Step, Tensors
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.buffers import Copy, Swap
from tensorweld.runtime.llvm import assembly


def write_stages(folder: Path, graph: Graph, opt_bisect: OptBisect) -> list[Path]:
    """A stage whose name has a suffix is source text."""
    files: dict[str, str] = {}
    names = TensorNames({})
    for stage, program in [("imported", graph), *opt_bisect.snapshots]:
        number = f"{len(files):02}-"
        if isinstance(program, str):
            files[number + stage] = program
            if stage.endswith(".ll"):
                files[f"{len(files):02}-assembly.s"] = assembly(program)
        else:
            files[f"{number}{stage.replace(' ', '-')}.txt"] = _text(program, names)
    files["decisions.txt"] = "\n".join(
        f"{number}. {decision.kind.value}: {describe(decision)}  {place_of_decision(decision)}"
        for number, decision in enumerate(opt_bisect.decisions, 1)
    )
    contents = {
        folder / name: f"{text.rstrip()}\n".encode(errors="backslashreplace")
        for name, text in files.items()
    }
    write_files(contents, makes_folders=True)
    return list(contents)


def _text(program: object, name: TensorNames) -> str:
    if isinstance(program, Graph):
        return format_graph(program, locations=True)
    if isinstance(program, Program):
        return "\n".join([f"main({_declared(program.params, name)}):", *_lines(program.main, name)])
    assert isinstance(program, Bufferized), program
    buffers = [
        f"{name(tensor)}: {tensor.type} in {buffer.space.name.lower()} at {buffer.position}, "
        f"the buffer of {name(buffer.tensor)}"
        for tensor, buffer in program.buffer_of.items()
    ]
    return "\n".join([*buffers, "", "main:", *_lines(program.main, name)])


def _declared(tensors: Tensors, name: TensorNames) -> str:
    bases = (f" from {name(tensor.base)}" if tensor.base else "" for tensor in tensors)
    return ", ".join(f"{name(x)}: {x.type}{base}" for x, base in zip(tensors, bases))


def _lines(block: Block, name: TensorNames) -> list[str]:
    lines = [line for step in block.steps for line in _step_lines(step, name)]
    lines += [f"yield {', '.join(map(name, block.results))}"] if block.results else []
    return [f"  {line}" for line in lines]


def _step_lines(step: Step, name: TensorNames) -> Iterator[str]:
    made = _declared(step.writes, name)
    match step:
        case Kernel():
            places = ", ".join(dict.fromkeys(str(stage.location) for stage in step.stages))
            yield f"{made} = kernel  at {places}"
            yield from (f"  {line}" for line in format_kernel(step, name).splitlines())
        case Loop():
            pairs = (f"{name(x)} = {name(init)}" for x, init in zip(step.carried, step.inits))
            yield from (f"{made} = with {', '.join(pairs)} while", *_lines(step.test, name))
            yield from ("do", *_lines(step.body, name))
        case Branch():
            yield f"{made} = branch on {name(step.index)}"
            for number, arm in enumerate(step.arms):
                yield from (f"arm {number}", *_lines(arm, name))
        case Call():
            yield f"{made} = {op_name(step.op)}({', '.join(map(name, step.arguments))})"
        case Demand():
            yield f"only a part of {name(step.tensor)} is needed"
        case Copy():
            ends = name(step.source.tensor), name(step.destination.tensor)
            yield f"copy the buffer of {ends[0]} to that of {ends[1]}: {step.reason}"
        case Swap():
            yield f"swap the buffers of {', '.join(name(buffer.tensor) for buffer in step.sources)}"
        case _:
            yield f"{made} = {type(step).__name__.lower()}"
