"""Finds the links in a model's unedited code. Read the files in this order:

1. `recorder` notes each torch call of a forward pass as a node (`operations`). `shares` says which nodes may be links
   and which products they weigh, and only their values are kept (`values`).
2. `search` goes back from each such product. It finds the scores of a gate (`gates`), or the links of one routing step
   (`links`), whose sum (`sums`) tells which axis is which (`steps`). `graph` follows axes from node to node.
3. `layer` groups steps into layers and reads them in our order of axes (`layout`).
4. `watch` does all this for each pass.
5. `edits` and `gate_edits` replace links on the way.
"""
