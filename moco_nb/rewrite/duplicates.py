from moco_nb.rewrite.passes import merging_duplicates as merging_duplicates
