#!lua flags=allow-oom
-- Records that every queue has been migrated.

if redis.call('HGET', K.format, 'current') == Build.FORMAT then
  redis.call('HDEL', K.format, 'migrating')
end
