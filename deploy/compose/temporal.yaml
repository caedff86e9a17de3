# Temporal's dynamic configuration, for any cluster that serves OpenTwine.

# Each host has a queue with one worker, which would otherwise wait on the wrong partition.
matching.numTaskqueueReadPartitions: [{value: 1}]
matching.numTaskqueueWritePartitions: [{value: 1}]

# The defaults allow only a few activities a second, one after another.
history.transferProcessorMaxPollRPS: [{value: 500}]
history.timerProcessorMaxPollRPS: [{value: 500}]

# Open polls count against this, and a host holds two while its worker is awake.
frontend.namespaceCount: [{value: 20000}]
