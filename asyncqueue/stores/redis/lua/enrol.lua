#!lua flags=allow-oom
-- Raises a queue's format to the store's oldest.
--
-- In:  the store's oldest format

if tonumber(format or 0) < tonumber(ARGV[1]) then redis.call('HSET', K.meta, 'format', ARGV[1]) end
return 1
