onstart:
    with plain_errors():
        plan.start()


onsuccess:
    plan.finish(succeeded=True)


onerror:
    plan.finish(succeeded=False)
