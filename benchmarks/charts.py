"""Draw the README's chart: the gain to first token, by the length of the prompt."""

from matplotlib import cycler, rcParams
from matplotlib.figure import Figure

from benchmarks.tables import WALL


def draw_gains(deployments, path):
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes, loads = figure.subplots(), set()
    # There are more deployments than colours, so the second round of colours gets another marker.
    axes.set_prop_cycle(cycler(marker=["o", "s"]) * rcParams["axes.prop_cycle"])
    for deployment in deployments:
        own = deployment.loads(WALL)
        pairs = [deployment.pair(WALL, "fast", load) for load in own]
        gains = [stock.milliseconds / ours.milliseconds for stock, ours in pairs]
        axes.plot([load.tokens for load in own], gains, label=deployment.label)
        loads.update(own)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(xscale="log", xlabel="Tokens in the prompt", ylabel="Speed-up to first token")
    axes.set_title(f"One rank on an {deployments[0].machine}", fontsize=10)
    axes.set_xticks([load.tokens for load in loads], [load.length() for load in loads])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)
