# Temporal's dynamic configuration, for any cluster that serves OpenTwine.
# If your namespace is not called opentwine, change the constraints. Repeat them for each one.

# Each host has a queue with one worker, which would otherwise wait on the wrong partition.
matching.numTaskqueueReadPartitions: [{value: 1, constraints: {namespace: opentwine}}]
matching.numTaskqueueWritePartitions: [{value: 1, constraints: {namespace: opentwine}}]

# Open polls count against this, and a host holds two while its worker is awake.
frontend.namespaceCount: [{value: 20000, constraints: {namespace: opentwine}}]

# The defaults allow only a few activities a second, one after another. Temporal has these two only
# for the whole cluster. They raise a limit on reads of its database, and lower none.
history.transferProcessorMaxPollRPS: [{value: 500}]
history.timerProcessorMaxPollRPS: [{value: 500}]
