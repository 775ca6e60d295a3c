-- The whole store's format. The code of format 1 doesn't know this record, and looks only at each
-- queue's own `format`, which enrol.lua keeps at the store's oldest.

-- Returns the current format, the oldest, and whether they are recorded. A store that has queues
-- and no record was written by the code of format 1, which may still be running.
function Format.read()
  local current, oldest = unpack(redis.call('HMGET', K.format, 'current', 'oldest'))
  if current then return tonumber(current), tonumber(oldest), true end
  local format = redis.call('EXISTS', K.queues) == 1 and 1 or Contract.FORMAT
  return format, format, false
end
