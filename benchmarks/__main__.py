from benchmarks import blur, scoring, step

blur.main()
step.main(levers=True)
scoring.main()
