-- K.queue_stats is a ring with one field for each minute of the day.

local SAMPLE = '>ddddd'

function Stats.add(completed, failed, retried, waited)
  if completed + failed + retried == 0 then return end
  local minute = math.floor(now / 60000)
  local field = Util.text(minute % Contract.HISTORY_MINUTES)
  local old = redis.call('HGET', K.queue_stats, field)
  if old then
    local old_minute, old_completed, old_failed, old_retried, old_waited =
      struct.unpack(SAMPLE, old)
    if old_minute == minute then
      completed, failed = completed + old_completed, failed + old_failed
      retried, waited = retried + old_retried, waited + old_waited
    end
  end
  local sample = struct.pack(SAMPLE, minute, completed, failed, retried, waited)
  redis.call('HSET', K.queue_stats, field, sample)
end
