const fromBase64 = text => Uint8Array.from(atob(text), character => character.charCodeAt(0));

function unpack(text) {
  return new Response(new Blob([fromBase64(text)]).stream().pipeThrough(new DecompressionStream("gzip"))).arrayBuffer();
}

function download(name, content, type) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([content], {type}));
  link.download = name.trim().replace(/[^\p{L}\p{N}._-]+/gu, "-").replace(/^[.-]+/, "");
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

// As in the CSV files that Python writes, text that a spreadsheet would run as a formula gets an apostrophe.
function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${SETTINGS.formulaStarts.includes(value[0]) ? "'" : ""}${value.replaceAll('"', '""')}"`;
}

document.addEventListener("click", async ({target}) => {
  const {csv, svg, file} = target.dataset;
  if (csv !== undefined) download(file, await unpack(csv), "text/csv");
  if (svg !== undefined) {
    const address = target.closest("[id]").querySelector("img").src;
    download(file, fromBase64(address.split(",")[1]), "image/svg+xml");
  }
});

// A closed table would be left out of the print.
addEventListener("beforeprint", () => {
  const closed = document.querySelectorAll("details:not([open])");
  for (const each of closed) each.open = true;
  addEventListener("afterprint", () => closed.forEach(each => each.open = false), {once: true});
});
