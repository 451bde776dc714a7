"""Draw the charts that the docs show, from the benchmarks' JSON."""

from matplotlib.figure import Figure

COLOURS = {"nsa_plugin": "#1a6fb5", "FlashInfer": "#d98e32"}


def bars(axes, title, labels, series):
    """Draw one group of labelled bars for each label, on a logarithmic axis."""
    height = 0.8 / len(series)
    for index, (name, values) in enumerate(series.items()):
        places = [row + index * height for row in range(len(labels))]
        drawn = axes.barh(places, values, height, label=name, color=COLOURS.get(name, "#9a9a9a"))
        axes.bar_label(drawn, [f"{value:,.1f}" for value in values], padding=2, fontsize=8)
    axes.set_yticks([row + 0.4 - height / 2 for row in range(len(labels))], labels)
    axes.set(title=title, xscale="log", xlabel="µs, logarithmic; shorter is better")
    axes.set_xlim(0.8, 3 * max(map(max, series.values())))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def draw(results, directory):
    def chart(name, height, *panels):
        figure = Figure(figsize=(10, height), layout="constrained")
        for axes, (title, rows, label, keys) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
        ):
            series = {name: [row[key] for row in rows] for name, key in keys.items()}
            bars(axes, title, [label.format(**row) for row in rows], series)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        figure.suptitle(results[name]["machine"]["gpu"], fontsize=9)
        figure.savefig(directory / f"{name}.png", dpi=90)

    def pair(suffix):
        return {"stock": f"stock_{suffix}", "nsa_plugin": f"plugin_{suffix}"}

    if "metadata" in results:
        rows, label = results["metadata"]["results"]["round"], "{steps} steps, {kv}, batch {batch}"
        host = ("Host time of one EAGLE round", rows, label, pair("host_us"))
        chart("metadata", 4, host, ("GPU time", rows, label, pair("gpu_us")))
    if "compress" in results:
        rows = [row for row in results["compress"]["results"]["shapes"] if row["head"] == 512]
        chart("compress", 7, ("Compressor, head 512", rows, "ratio {ratio}, {shape}", pair("us")))
    if "softmax" in results:
        keys = {"torch": "torch_us", "FlashInfer": "flashinfer_us", "nsa_plugin": "plugin_us"}
        rows = results["softmax"]["results"]
        chart("softmax", 4.5, ("Softmax, width 129,280", rows, "rows: {rows}", keys))
