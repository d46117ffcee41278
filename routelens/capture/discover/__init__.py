"""Finds the links in a model's unedited code. Read the files in this order:

1. `recorder` notes each torch call of a forward pass as a node (`operations`), with its place in the code (`source`).
   `shares` says which nodes may be links and which products they weigh, and only their values are kept (`values`).
2. `search` goes back from each such product. It finds the scores of a gate (`gates`, `numbering`), or the links of one
   routing step (`links`), whose sum (`sums`) tells which axis is which (`steps`). `graph` follows axes between nodes.
3. `layer` reads a layer's steps in our order of axes (`layout`). Where nothing can be read, `advice` says what to mark
   (`marker`, `marks`).
4. `watch` does all this for each pass. `edits` and `gate_edits` replace links on the way.
"""
