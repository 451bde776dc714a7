"""`nsa-plugin replay`: reproduce a failure dump."""

from __future__ import annotations

from pathlib import Path

from nsa_plugin.verify.dump import DumpError, load_dump
from nsa_plugin.verify.reproduce import reproduce

_MISFITS = (LookupError, ArithmeticError, AttributeError, TypeError, ValueError, RuntimeError)
_VERDICTS = {
    True: "nsa_plugin's kernel is right on these inputs, in Triton's interpreter. So the buffer "
    "was not refreshed, was overwritten afterwards, or was built by other code.",
    False: "nsa_plugin's kernel is wrong on these inputs in Triton's interpreter too: the fault "
    "is the kernel's.",
    None: "The expected values are the library's, as recorded.",
}


def run(file: Path) -> int:
    recorded = load_dump(file)
    print(f"Recorded:   {recorded}")
    if not recorded.evidence.tensors:
        print("The dump holds only this report: its inputs are addresses, or come from prompts.")
        return 1
    try:
        result = reproduce(recorded)
    except _MISFITS as cause:
        raise DumpError(f"{file} is a damaged dump: its tensors do not fit ({cause})") from cause
    if result.error is None:
        print("Not reproduced: the recorded buffer equals the reference computed here.")
        return 0
    print(f"Reproduced: {result.error}")
    if result.error.count < recorded.count:
        print("The dump holds the first wrong row, so this count is that row's.")
    print(_VERDICTS[result.kernel_is_right])
    return 1
