#!lua flags=allow-oom
-- Records the store's format, and then lists a name. In that order, a new store is never taken for
-- one of format 1.
--
-- In:  whether to finish the upgrade; and perhaps a name, with each list that it belongs in
-- Out: the oldest format whose code may work on the store

local finish, name = ARGV[1] == '1', ARGV[2]
local LISTS = {queues = K.queues, followed = K.followed, registers = K.register_names}

local current, oldest, is_recorded = Format.read()
if oldest > Contract.FORMAT then return redis.error_reply('STOREFORMAT ' .. oldest) end
if not is_recorded or (finish and oldest < Contract.FORMAT) then
  if finish then oldest = Contract.FORMAT end
  redis.call('HSET', K.format, 'current', math.max(current, Contract.FORMAT), 'oldest', oldest)
end
for at = 3, #ARGV do redis.call('SADD', LISTS[ARGV[at]], name) end
return oldest
