"""What the parse-tree analysis rests on: deriving one image's tree, and drawing it."""
