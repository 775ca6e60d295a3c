#!lua flags=no-writes
-- Measures a page of lanes: those after a given one, or those found at even steps through all the
-- waiting jobs, which misses no lane that is longer than a step.
--
-- In:  the lane to start after (or empty), the step (or 1), the most lanes
-- Out: how many jobs are waiting in all; and for each lane: {lane, its length, its front's
--      ready_at, how many of its group's jobs are active}

local lane, step, most = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])

local total, _, revoked = redis.call('ZCARD', K.waiting), Revoked.count()

local function next_lane()
  if step == 1 then return Lanes.after(lane) end
  local rank = math.ceil(Index.rank(K.waiting, lane .. '\1', 0, total) / step) * step
  local entry = redis.call('ZRANGE', K.waiting, rank, rank)[1]
  return entry and (struct.unpack('s', entry))
end

local lanes = {}
while #lanes < most do
  lane = next_lane()
  if not lane then break end
  local length = Index.count_under(K.waiting, lane)
  local active = Locks.active_in(string.sub(lane, 2), revoked)
  lanes[#lanes + 1] = {lane, length, Lanes.front_ready_at(lane), active}
end
return {total, lanes}
