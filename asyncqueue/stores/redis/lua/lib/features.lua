-- The features that a queue has ever used, as sorted names with spaces between. catalog.py lists
-- them. A script that was built for other features refuses to run, and its process builds another.

function Features.add(new_names)
  local names = {}
  for name in string.gmatch((queue.uses or '') .. ' ' .. new_names, '%S+') do
    if not names[name] then names[name], names[#names + 1] = true, name end
  end
  table.sort(names)
  local uses = table.concat(names, ' ')
  if uses ~= queue.uses then
    queue.uses = uses
    redis.call('HSET', K.meta, 'uses', uses)
  end
end
