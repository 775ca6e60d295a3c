-- Taking jobs from the lanes in rotation, within the limits, and locking them.

--#include limits
--#include locks
--#include requeue

local PASS_OVER_TIME, PASS_OVER_COUNT, MAX_PARKED = 5000, 32, 200

-- Whether this worker should leave the job to another. Notes in `pass` when it next needn't.
local function passes_over(job, worker, pass)
  local by, offset, deadline = string.match(job.holder, '^(%w+) (%S+) (%d+)$')
  if by ~= worker or (deadline ~= '0' and tonumber(deadline) <= now) then return false end
  if pass.others == nil then
    local live = redis.call('ZRANGEBYSCORE', K.workers, '(' .. NOW, '+inf', 'LIMIT', '0', '2')
    pass.others = live[2] ~= nil or (live[1] ~= nil and live[1] ~= worker)
  end
  if not pass.others then return false end
  if deadline == '0' then
    deadline, pass.news = text(now + PASS_OVER_TIME), true
    job.holder = by .. ' ' .. offset .. ' ' .. deadline
  end
  job.offset, pass.deadline = tonumber(offset), math.min(pass.deadline or math.huge, deadline)
  pass[#pass + 1] = job
  return true
end

-- Gives a lane its turn, adding at most `most` jobs to `taken`. Returns how many it added.
local function take_turn(lane, most, shared, taken, worker, pass)
  local entries, before = peek(lane, most + 1), #taken
  local jobs = pop(lane, entries, math.min(most, #entries))
  for i = 1, #jobs do
    local job = jobs[i]
    if job.holder == '' or not passes_over(job, worker, pass) then taken[#taken + 1] = job end
  end
  if #entries <= most then
    redis.call('ZREM', K.lanes, lane)
  elseif shared and #taken > before then
    redis.call('ZADD', K.lanes, turn_score(lane, reserve(1) + 1), lane)
  end
  return #taken - before
end

local function take(count, group_limit, worker, pass)
  local taken, parked = {}, 0
  while #taken < count and parked < MAX_PARKED and #pass < PASS_OVER_COUNT do
    local lane, rival = unpack(redis.call('ZRANGE', K.lanes, '0', '1'))
    if not lane then break end
    -- A lane that has its priority to itself would get every turn, so it takes them at once.
    local shared = rival and string.byte(rival) == string.byte(lane)
    local most, group, window = shared and 1 or count - #taken, string.sub(lane, 2), nil
    if group_limit and group ~= '' then
      local room
      room, window = group_limit:allowance(group, redis.call('HGET', K.running, group) or 0)
      most = math.min(most, room)
    end
    if most <= 0 then
      park(lane, window and window.room <= 0 and window:reopens_at())
      parked = parked + 1
    else
      local starts = take_turn(lane, most, shared, taken, worker, pass)
      if starts > 0 and group ~= '' then redis.call('HINCRBY', K.running, group, starts) end
      if starts > 0 and window then window:spend(starts) end
    end
  end
  return taken
end

-- Returns the jobs' ids; their ids and records; whether another claim might get more; whether
-- another worker should look; and when this one should at the latest.
local function claim(count, worker, token, lock_end, wanted, held_back)
  if paused then return {}, {}, false, false, nil end
  local queue_limit, group_limit
  if override or declared then queue_limit, group_limit = read_limits(override or declared) end
  local room, window, pass = math.huge, nil, {}
  if queue_limit then room, window = queue_limit:allowance('', redis.call('ZCARD', K.active)) end
  local jobs = {}
  for _, id in ipairs(wanted) do
    local job = parse(id, redis.call('HGET', K.jobs, id))
    if job and job.state == WAITING then
      local group, group_room, group_window = string.sub(job.lane, 2), math.huge, nil
      if group_limit and group ~= '' then
        group_room, group_window =
          group_limit:allowance(group, redis.call('HGET', K.running, group) or 0)
      end
      if room > #jobs and group_room > 0 then
        if redis.call('ZREM', K.waiting, waiting_entry(job)) == 1 then
          if not peek(job.lane, 1)[1] then redis.call('ZREM', K.lanes, job.lane) end
          if group ~= '' then redis.call('HINCRBY', K.running, group, 1) end
          if group_window then group_window:spend(1) end
          jobs[#jobs + 1] = job
        end
      elseif not (window and window.room <= #jobs or group_window and group_window.room <= 0) then
        held_back[#held_back + 1] = id
      end
    end
  end
  for _, job in ipairs(take(math.min(count, room - #jobs), group_limit, worker, pass)) do
    jobs[#jobs + 1] = job
  end

  local ids, locks = {}, {}
  for i = 1, #jobs do
    local job = jobs[i]
    job.attempts = job.attempts == '0' and '1' or text(job.attempts + 1)
    job.state, job.holder, job.started_at = ACTIVE, token, NOW
    ids[i], locks[2 * i - 1], locks[2 * i] = job.id, lock_end, lock_entry(job)
  end
  local records = save(jobs)
  bulk('ZADD', K.active, locks)
  if window and jobs[1] then window:spend(#jobs) end

  local open = redis.call('EXISTS', K.lanes) == 1
  local more = open and room > #jobs and (#pass < PASS_OVER_COUNT or jobs[1] ~= nil)
  local look_at = pass.deadline
  if open and window and window.room <= 0 then
    look_at = math.min(look_at or math.huge, window:reopens_at())
  end
  for _, job in ipairs(pass) do
    put_behind(job, job.offset)
  end
  -- Passing over the same job again is no news, or two workers could wake each other for ever.
  return ids, records, more, more or pass.news, look_at
end
