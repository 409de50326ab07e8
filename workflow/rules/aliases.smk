# Names for several jobs (an evaluation of every model), and second names for one (two stages with equal settings).
for alias, receipts in plan.aliases.items():

    rule:
        name:
            alias
        input:
            receipts,
        localrule: True
