#!lua flags=allow-oom
-- Brings a queue into being, and adds to the features that it uses.
--
-- In:  features, with spaces between
-- Out: the features that the queue now uses, whether it is new

if not queue.exists then redis.call('HSET', K.meta, 'format', Build.FORMAT) end
Features.add(ARGV[1])
return {queue.uses, not queue.exists}
