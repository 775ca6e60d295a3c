-- Messages to workers and watchers. Each worker has its own "added" channel, and K.idle lists those
-- that found nothing to do, so a new job costs one claim however many workers there are.
--
-- A script notes what is news as it goes, and sends it once, at its end.

local MOST_TRIES = 32
local REFUSAL_COUNTS_FOR = 600000
local FULL_PENALTY = 60000
local EITHER_WATCH = '[' .. Flag.WATCHED .. Flag.AWAITED .. ']'

local news = {ids = {}, work = false}
local was_refused = false

-- A user without channel rights is refused here, after the script's writes, which must stand.
-- Returns false if nobody was listening.
function Notifications.publish(channel, message)
  local heard = redis.pcall('PUBLISH', string.sub(K.meta, 1, -#'meta' - 1) .. channel, message)
  if type(heard) == 'number' then return heard > 0 end
  was_refused = true
  -- Workers must poll now, which they learn when the deadline is next worked out.
  queue.deadline = 0
  redis.call('HSET', K.meta, 'muted_at', NOW, 'deadline', '0')
  return true
end

-- Whether workers must poll, because some producer can't wake them.
function Notifications.were_lately_refused()
  return now - (redis.call('HGET', K.meta, 'muted_at') or 0) < REFUSAL_COUNTS_FOR
end

function Notifications.refused()
  return was_refused
end

-- Notes the jobs that somebody watches.
function Notifications.changed(jobs, ended)
  local ids = news.ids
  for i = 1, #jobs do
    local job = jobs[i]
    if job.flags ~= '' then
      local is_watched = string.find(job.flags, ended and EITHER_WATCH or Flag.WATCHED)
      if is_watched then ids[#ids + 1] = job.id end
      if ended then job.flags = string.gsub(job.flags, EITHER_WATCH, '') end
    end
  end
end

function Notifications.work_added()
  news.work = true
end

-- Wakes one idle worker, which wakes the next if it leaves work behind. A second stands by, in
-- case the first is frozen. A channel that nobody hears may be a dead worker's (or, on a cluster,
-- be heard on another node), so the next is tried.
function Notifications.wake_one()
  for _ = 1, MOST_TRIES do
    local worker = redis.call('ZPOPMAX', K.idle)[1]
    if not worker then return end
    -- Redis writes to the last subscriber first, and the standby is in no hurry.
    local standby = redis.call('ZRANGE', K.idle, '-1', '-1')[1]
    if standby then Notifications.publish('added:' .. standby, 'standby') end
    if Notifications.publish('added:' .. worker, 'added') then return end
  end
end

-- Passes work on to another worker if need be, and lists this one as idle if it has no more to do.
function Notifications.after_claim(worker, has_more, wakes_another, is_full)
  -- While every worker is busy there is nobody to wake, and one look shows that.
  if wakes_another and redis.call('EXISTS', K.idle) == 1 then
    redis.call('ZREM', K.idle, worker)
    Notifications.wake_one()
  end
  -- The latest to go idle is woken first, as the likeliest to be alive; a full one, last.
  if not has_more then redis.call('ZADD', K.idle, is_full and now - FULL_PENALTY or NOW, worker) end
end

function Notifications.tell_watchers()
  if news.ids[1] then Notifications.publish('changed', table.concat(news.ids, '\0')) end
end

-- Sends the news so far, and returns whether there was new work.
function Notifications.send()
  Notifications.tell_watchers()
  local has_work = news.work
  if has_work then Notifications.wake_one() end
  news.ids, news.work = {}, false
  return has_work
end
